# Settings that are left out are searched for on the fit images (docs/wbf.md).
model:
  method: nms
  options:
    tune: true
