from tokenrig.core.requests import Sampling


def test_given_values_win_over_defaults_even_when_zero():
    defaults = Sampling(temperature=0.7, top_k=40)
    assert Sampling(temperature=0, top_p=0.5).over(defaults) == Sampling(0, top_p=0.5, top_k=40)
