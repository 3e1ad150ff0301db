# The SVM that LambdaMART is compared with (docs/lambdamart.md). Add a backbone to give it pixels.
model:
  method: svm
  options:
    suppress: 0.4
