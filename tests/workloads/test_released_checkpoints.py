"""Checkpoints that a release's own code wrote go on with today's."""

import shutil

import pytest
import torch

from tests.release.releases import RELEASES, Release
from tests.workloads.nmt_rig import modules, write_numbers
from tests.workloads.training_rig import BERT, NMT, RESNET, distance, iterations, train, write_photos, write_text

# Without dropout, whose random numbers may differ, both must take the same steps from the same checkpoint.
CASES = {
    NMT: (write_numbers, {"DROPOUT": 0, "BEAM": 1}),
    BERT: (write_text, {"PHASE2": 0}),
    RESNET: (write_photos, {}),
}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda commit: commit[:7])
def released(request, tmp_path_factory):
    return Release(request.param, tmp_path_factory.mktemp("release")).tree / "workloads"


def run(folder, output, monkeypatch, **values):
    with modules(folder) as workload, monkeypatch.context() as patch:
        if folder.name == BERT.name:
            patch.setattr(workload.model.Bert.__init__, "__defaults__", (0.0,))
        if hasattr(workload, "team"):  # the first release's train-nmt always ends its process
            patch.setattr(workload.team.Team, "leave", lambda *_: torch.distributed.destroy_process_group())
        return train(workload, output, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PRECISION="fp32", **values)


@pytest.mark.parametrize("workload", CASES, ids=lambda folder: folder.name)
def test_a_released_checkpoint_goes_on_as_it_would_have(released, workload, tmp_path, monkeypatch):
    write, values = CASES[workload]
    values = {**values, "DATA": write(tmp_path / "data"), "COMPILE": 0}
    run(released / workload.name, tmp_path / "then", monkeypatch, STEPS=4, **values)
    start = torch.load(tmp_path / "then" / "model.pt")["weights"]
    shutil.copytree(tmp_path / "then", tmp_path / "now")
    before = run(released / workload.name, tmp_path / "then", monkeypatch, STEPS=8, **values)
    size = "auto" if workload == NMT else "debug"  # what auto picks has changed, and must yield to a checkpoint
    after = run(workload, tmp_path / "now", monkeypatch, STEPS=8, SIZE=size, **values)

    then, now = (torch.load(tmp_path / name / "model.pt") for name in ("then", "now"))
    changes = ([saved["weights"][name].cpu() - start[name].cpu() for name in start] for saved in (now, then))
    assert distance(*changes) < 0.01
    assert [row["step"] for row in iterations(tmp_path / "now")] == list(range(1, 9))
    assert (now.keys(), now["version"]) == (then.keys(), then["version"])
    assert after.keys() >= before.keys()
    assert after["val_loss"] == pytest.approx(before["val_loss"], abs=0.002)
