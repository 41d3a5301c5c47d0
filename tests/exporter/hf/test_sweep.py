import json
from pathlib import Path

import pytest

from benchmarks import sweep
from benchmarks.architectures import CASES


@pytest.mark.parametrize("model_type", ["mixtral", "whisper", "paligemma", "resnet"])
def test_a_case_has_pytorchs_numbers_and_shared_bodies(model_type):
    result = sweep.export_case(model_type)
    assert result["passed"], result["remark"]
    assert result["calls"] > result["bodies"] > 0


def test_the_page_shows_the_recorded_results_of_every_case():
    results = json.loads(Path(sweep.__file__).with_suffix(".json").read_text())
    assert results.keys() == CASES.keys()
    assert (
        sweep.table(results)
        in (Path(sweep.__file__).parents[1] / "docs" / "reference" / "sweep.md").read_text()
    )
