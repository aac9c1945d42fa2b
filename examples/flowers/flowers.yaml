# TensorFlow's flower photos, or any folder with a subfolder for each class:
#   stoker train examples/flowers/flowers.yaml data.train=path/to/flower_photos
task: image
data:
  train: flower_photos
  valid: null                        # so few photos are better spent on training
  test: 0.2
  size: 160                          # half the work of the model's own 224
model: timm/resnet18.a1_in1k
epochs: 8
