import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch

from ppg_mpi import load_policy
from ppg_mpi.errors import InputError
from tests.support import GOLDEN

EXPECTED = json.loads((GOLDEN / "openai_expected.json").read_text())["models"]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_outputs_are_those_of_openais_code(name):
    policy = load_policy(GOLDEN / name)
    frames = torch.from_numpy((np.arange(2 * 64 * 64 * 3).reshape(2, 64, 64, 3) ** 2 % 251).astype(np.uint8))
    logits, value, aux_value = policy.model(frames)
    ours = {"log_probabilities": logits.log_softmax(-1), "value": value, "aux_value": aux_value}
    torch.testing.assert_close(
        ours, {key: torch.tensor(EXPECTED[name][key]) for key in ours}, atol=1e-5, rtol=0
    )
    assert f"openai-{policy.config.arch}.jd" == name


def test_any_other_callable_is_refused_without_running(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "mark"),)

    torch.save(MakesAFolder(), tmp_path / "zip.jd", pickle_protocol=pickle.HIGHEST_PROTOCOL)
    (tmp_path / "bare.jd").write_bytes(pickle.dumps(MakesAFolder()))
    torch.save({"weight": torch.ones(2)}, tmp_path / "other.pt")
    for name, message in {
        "zip.jd": "names 'posix.mkdir'",
        "bare.jd": "not a model.jd",
        "other.pt": "not a model.jd",
    }.items():
        with pytest.raises(InputError, match=message):
            load_policy(tmp_path / name)
    assert not (tmp_path / "mark").exists()


def test_a_tensor_that_reaches_past_its_bytes_is_refused(tmp_path):
    with (
        zipfile.ZipFile(GOLDEN / "openai-dual.jd") as whole,
        zipfile.ZipFile(tmp_path / "cut.jd", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 8 if name.endswith("data/0") else None])
    with pytest.raises(InputError, match=r"not a model\.jd"):
        load_policy(tmp_path / "cut.jd")
