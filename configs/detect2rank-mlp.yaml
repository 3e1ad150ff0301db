# Detect2Rank's features with a small network as the ranker.
model:
  method: detect2rank
  options:
    ranker: mlp
