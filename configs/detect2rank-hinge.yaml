# Detect2Rank with the support vector classifier (PoW1).
model:
  method: detect2rank
  options:
    loss: hinge
