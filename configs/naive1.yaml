# Naive I: one list, by calibrated score.
model:
  method: naive1
