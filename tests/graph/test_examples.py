from experiments import digits_cnn, graph_decoder


def test_the_residual_cnn_learns_the_digits():
    assert digits_cnn.held_out_accuracy() >= 0.97


def test_the_quantised_decoder_layer_matches_the_zoo():
    assert graph_decoder.largest_difference("int8") < 1e-5
