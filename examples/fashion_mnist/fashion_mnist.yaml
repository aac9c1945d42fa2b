# The data is Debian's package: apt install dataset-fashion-mnist
task: image
data:
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  valid: 0.02
  test: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  labels: [T-shirt, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
  augment: [{type: crop, padding: 1}, flip]
model: resnet
epochs: 10
