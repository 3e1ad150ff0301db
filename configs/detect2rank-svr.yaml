# Detect2Rank with support vector regression of the overlap (PoW3).
model:
  method: detect2rank
  options:
    loss: squared_epsilon_insensitive
