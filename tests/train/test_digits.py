from examples import digits


def test_the_example_reaches_97_per_cent_on_held_out_images():
    assert digits.train(threads=1)[1] >= 0.97
