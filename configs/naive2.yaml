# Naive II: the detectors take turns.
model:
  method: naive2
