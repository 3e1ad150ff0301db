# Naive III: the best detector's boxes come first.
model:
  method: naive3
