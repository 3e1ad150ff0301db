# Detect2Rank with the RankNet loss.
model:
  method: detect2rank
  options:
    loss: ranknet
