def prepare():
    pass


def check(names):
    assert names["scores"].mean() > 0.3 and names["search"].best_score_ > 0.9
    assert names["classifier"].model_[0].out_features == 32
