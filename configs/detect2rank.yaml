# Detect2Rank with its best ranker, logistic regression (PoW2).
model:
  method: detect2rank
  options:
    loss: logistic
