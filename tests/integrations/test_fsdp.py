"""The Trainer, Accelerate and Lightning under FSDP2. The checks are in `fsdp_jobs`."""

from tests.integrations.fsdp_jobs import CHECKS, LAUNCHES
from tests.support import python


def test_every_check_passes_on_every_rank(tmp_path):
    """One test, so that a parallel run of the suite launches the ranks only once."""
    python("-m", "tests.integrations.fsdp_jobs", tmp_path, timeout=1200)
    assert not (failed := [f"{f.name}\n{f.read_text()}" for f in tmp_path.glob("*.failed")]), (
        "\n".join(failed)
    )
    ranks = {name: range(LAUNCHES[launch]) for name, (launch, _) in CHECKS.items()}
    expected = {f"{name}.{rank}.passed" for name in ranks for rank in ranks[name]}
    assert {file.name for file in tmp_path.glob("*.passed")} == expected
