import numpy as np
import pytest

import gearline
from gearline.text import Reranker
from tests.text import models


def test_scores_are_the_logits_of_the_pairs(tmp_path):
    documents = models.texts(20, longest=15)
    reranker = Reranker(models.reranker_folder(tmp_path / "model"))
    scores = reranker.score("w1 w2", documents)
    assert (scores.dtype, reranker.score("w1", []).shape) == (np.float32, (0,))
    np.testing.assert_allclose(scores, models.logits("w1 w2", documents), atol=1e-5)
    np.testing.assert_array_equal(scores, [reranker.score("w1 w2", [document])[0] for document in documents])

    long = ["w3", "w4 " * 30]
    with pytest.raises(gearline.InvalidInput, match="Document 1, with the query, has 35 tokens"):
        reranker.score("w1 w2", long)
    with pytest.raises(gearline.InvalidInput, match="The query must be a string"):
        reranker.score(["w1"], documents)
    reranker.save(tmp_path / "saved")
    cut = Reranker(tmp_path / "saved", truncate=True).score("w1 w2", long)
    np.testing.assert_allclose(cut, models.logits("w1 w2", long), atol=1e-5)


@pytest.mark.parametrize("labels", [0, 3])
def test_a_model_with_other_outputs_is_refused(tmp_path, labels):
    with pytest.raises(gearline.Unsupported, match="one score for each pair"):
        Reranker(models.write(tmp_path, models.bare_files(labels=labels)))
