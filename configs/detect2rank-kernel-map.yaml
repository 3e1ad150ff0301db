# Detect2Rank with logistic regression on the chi-squared kernel map.
model:
  method: detect2rank
  options:
    kernel_map: true
