# Detect2Rank with RankSVM (PaW1).
model:
  method: detect2rank
  options:
    loss: ranksvm
