def loss(output, target):
    return (output - target).square().mean()
