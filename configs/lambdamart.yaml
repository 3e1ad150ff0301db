# Bagged LambdaMART (docs/lambdamart.md). Without a backbone the trees read the detectors' scores alone.
model:
  method: lambdamart
  options:
    rounds: 3
    bags: 4
