# Detect2Rank with the LambdaRank loss.
model:
  method: detect2rank
  options:
    loss: lambdarank
