# The default method: a small network that refines, ranks and de-duplicates the boxes.
model:
  method: net
