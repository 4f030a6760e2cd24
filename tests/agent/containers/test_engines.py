"""Jobs in containers, under a real Docker and a real Apptainer. The GPUs are pretend ones."""

import contextlib
import os
import subprocess
import sys
import sysconfig

import pytest

from gpuherd.agent.containers import apptainer, docker
from gpuherd.agent.system.gpus import Gpu
from tests.agent.system.test_gpus import FOUR
from tests.engines import Docker, Registry, installed, make_image
from tests.hosts import STUDENT, Hosts, private_mounts
from tests.rig import until
from tests.slurm import Slurm

WORD = "a'b\" $(id) `id` $HOME \\n,c=d\n é "
# It notes what it has been given, and waits. Its save needs the image's files, and takes a while.
HOLD = """
secrets: [TOKEN]
vars: {WORD: ""}
run: |
  printf %s "$WORD" > "$OUTPUT_DIR/word"
  echo "given: $(id -u) $FROM_IMAGE ${#TOKEN} $TOKEN [${PYTHONPATH-}${SLURM_NTASKS-}] $NCCL_IB_HCA"
  [ "$HOME" = "$CACHE_DIR" ]
  [ -d "${DATA-.}" ]
  python hold.py
"""
HOLD_PY = """
import os, signal, time
def save(*_):
    time.sleep(0.5)
    import decimal
    open(os.environ["OUTPUT_DIR"] + "/checkpoint", "w").write("saved")
    raise SystemExit(143)
signal.signal(signal.SIGTERM, save)
print("holding with cards", os.environ.get("NVIDIA_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"])
time.sleep(600)
"""
# Each rank has one of two points, so only both together find the line through them.
TRAIN = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
x, line = torch.tensor([[-1.0, 1.0], [1.0, 1.0]])[dist.get_rank()], torch.zeros(2, requires_grad=True)
for _ in range(20):
    (gradient,) = torch.autograd.grad((line @ x - (3 * x[0] + 2)) ** 2, line)
    dist.all_reduce(gradient)
    line.data -= 0.2 * gradient
print("learned y = %.2f x + %.2f" % tuple(line.tolist()), "as", os.getuid(), os.environ["FROM_IMAGE"])
dist.destroy_process_group()
"""
# Inside a container, which alone has FROM_IMAGE, it does not list the last card.
SMI = f"""#!/bin/sh
case $1 in
--query-gpu=index,uuid,*) printf "{FOUR}" ;;
-L) for n in 0 1 2 3; do [ "$n$FROM_IMAGE" = 3yes ] || echo "GPU $n: Tesla T4 (UUID: GPU-$n)"; done ;;
esac
"""
DEFINITION = """Bootstrap: localimage
From: {}
%files
  module.txt /
%post
  cat /module.txt > "$(python -c 'import os; print(os.path.dirname(os.__file__))')/torch.py"
%environment
  export WORD=other
"""
TORCH = "import os; raise SystemExit('no kernel image' if os.environ['CUDA_VISIBLE_DEVICES'] == '0' else 0)"
OF_THE_HOST = {"PYTHONPATH": "/usr/lib/python3/dist-packages", "NCCL_IB_HCA": "mlx5"}


class HostsWithPackages(Hosts):
    """The student can read the packages of this Python at `folder/packages`, wherever the project lies."""

    def add_student(self, home, shell="/bin/bash"):
        (self.folder / "packages").mkdir(exist_ok=True)
        mount = f"mount --bind '{sysconfig.get_path('purelib')}' {self.folder}/packages"
        return f"{super().add_student(home, shell)}; {mount}"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    installed("")
    return make_image(tmp_path_factory.mktemp("image") / "image.tar")


@pytest.fixture
def registry(archive):
    with contextlib.closing(Registry(archive)) as made:
        yield made


def driver(folder):
    (folder / "driver").mkdir()
    (folder / "driver/nvidia-smi").write_text(SMI)
    (folder / "driver/nvidia-smi").chmod(0o755)
    return folder / "driver"


def hold_and_cancel(project, yaml, files, user):
    """Run HOLD, check what it was given and that it saves when cancelled, and return its log."""
    folder = project.workload("hold", HOLD + yaml, {"hold.py": HOLD_PY, **files})
    client = project.spawn("env", "TOKEN=s3cret-value", "fab", "deploy", folder, "--set", f"WORD={WORD}")
    said = ""
    while "holding" not in said:
        line = client.stdout.readline()
        assert line, said
        said += line
    project.fab("cancel")
    client.communicate()
    outputs = project.last_run() / "node0/outputs"
    assert f"given: {user} yes 12 *** [] mlx5" in project.log()
    assert ((outputs / "word").read_text(), (outputs / "checkpoint").read_text()) == (WORD, "saved")
    return project.log()


@pytest.mark.heavy
def test_docker_builds_and_runs_a_job_that_saves_and_refuses_one_that_lacks_its_gpu(lab, hosts, archive):
    with contextlib.closing(Docker(hosts.folder / "docker", archive)) as engine:
        path = f"{driver(hosts.folder)}:{engine.variables['PATH']}"
        host = hosts.sshd("lab", variables={**OF_THE_HOST, **engine.variables, "PATH": path})
        project = lab(host.entry("lab"))
        (data := hosts.folder / 'a, "b"').mkdir()
        yaml = f"environment: {{dockerfile: Dockerfile}}\ngpus: [1, 2]\ninputs: {{DATA: 'node:{data}'}}"
        files = {"Dockerfile": "FROM small\nCOPY Dockerfile /\n"}
        log = hold_and_cancel(project, yaml, files, 0)
        assert "holding with cards GPU-1,GPU-2" in log
        assert "sha256:" in (project.last_run() / "node0/packages.txt").read_text()
        assert not engine.run("ps", "--all", "--quiet")

        blind = project.workload("blind", "environment: {docker: small}\ngpus: [2, 3]\nrun: echo trained")
        assert "The container does not see GPU 3" in project.refused("fab", "deploy", blind)
        project.fab("clean")
        assert engine.run("images", "--format={{.Repository}}") == "small"


@pytest.mark.heavy
def test_an_ordinary_user_s_host_with_no_docker_runs_images_and_definitions(lab, hosts, registry):
    programs, home = installed("apptainer/bin"), hosts.folder / "lab/home"
    # As at many sites, Apptainer is a module.
    module = f"() {{ [ $2 = apptainer ] && PATH=$PATH:{programs}; }}"
    variables = {**OF_THE_HOST, "PATH": f"{driver(hosts.folder)}:/usr/bin:/bin", "BASH_FUNC_module%%": module}
    host = hosts.sshd("lab", variables=variables, wrapper=private_mounts(hosts.add_student(home)))
    os.chown(home, STUDENT, STUDENT)
    project = lab(host.entry("lab", user="student"))
    image = hosts.folder / "base.sif"
    command = ["apptainer", "build", "--disable-cache", "--mksquashfs-args=-no-compression", image]
    subprocess.run([*command, f"docker://{registry.name}"], env={"PATH": f"{programs}:{os.defpath}"}, check=True)

    files = {"my.def": DEFINITION.format(image).replace("\n", "\r\n"), "module.txt": TORCH}
    yaml = "environment: {apptainer: my.def}\n"
    assert "holding with cards 1,2" in hold_and_cancel(project, yaml + "gpus: [1, 2]", files, STUDENT)
    said = project.refused("fab", "deploy", project.workload("cpu", yaml + "gpus: [0]\nrun: echo trained", files))
    assert "no kernel image" in said
    assert "PyTorch cannot use the node's Tesla T4" in said
    assert "Building" not in said

    blind = project.workload("blind", f"environment: {{docker: '{registry.name}'}}\ngpus: [3]\nrun: echo trained")
    assert "The container does not see GPU 3" in project.refused("fab", "deploy", blind)


@pytest.mark.heavy
def test_an_ordinary_user_s_docker_image_trains_on_two_nodes_of_a_slurm_under_apptainer(project, registry):
    programs = installed("apptainer/bin")
    if os.path.realpath(sys.executable) != os.path.realpath("/usr/bin/python3"):
        pytest.skip("the image has the system's Python, and PyTorch is installed for another")
    with contextlib.closing(HostsWithPackages()) as hosts, contextlib.closing(Slurm(hosts)) as slurm:
        (scratch := slurm.shared / 'a, "b"').mkdir()
        os.chown(scratch, STUDENT, STUDENT)
        login = slurm.student_login()
        profile = {**OF_THE_HOST, "PATH": f"{driver(hosts.folder)}:$PATH:{programs}:{slurm.folder}/bin"}
        (hosts.folder / "student/home/.profile").write_text("".join(f"export {k}={v}\n" for k, v in profile.items()))
        slurm.use(project, login, workDir=scratch)
        image = f"environment: {{docker: '{registry.name}'}}\n"
        run = f"nodes: 2\ngpus: 0\ninputs: {{PACKAGES: 'node:{hosts.folder}/packages'}}\n"
        run += "run: PYTHONPATH=$PACKAGES python -m torch.distributed.run train.py"
        folder = project.workload("train", image + run, {"train.py": TRAIN})
        project.fab("deploy", folder)
        for node in ("node0", "node1"):
            assert f"learned y = 3.00 x + 2.00 as {STUDENT} yes" in project.log(node)
        assert project.last_job()["allocation"]["hosts"] == "n[1-2]"

        assert "holding with cards 0\n" in hold_and_cancel(project, image + "nodes: 1\ngpus: 1", {}, STUDENT)
        assert registry.downloads == 1
        until(lambda: not slurm.queue())


@pytest.mark.parametrize("purged", [None, "image-*/lib/libc.so", "image-*.built"])
def test_an_image_that_a_purge_has_thinned_is_unpacked_again_and_a_running_job_keeps_the_old(tmp_path, purged):
    program, recipe = tmp_path / "apptainer", {"kind": "docker", "name": "small", "image": "small"}
    program.write_text('#!/bin/sh\necho >> "$0.calls"; mkdir -p "$5/lib"; touch "$5/lib/libc.so" "$5/lib/libm.so"')
    program.chmod(0o755)
    image = apptainer.obtain(str(program), tmp_path, recipe, tmp_path)
    in_use = os.open(image, os.O_RDONLY)
    for path in list(tmp_path.glob(f"envs/{purged}")):
        path.unlink()

    for _ in range(2):
        assert apptainer.obtain(str(program), tmp_path, recipe, tmp_path) == image
        assert sorted(os.listdir(f"{image}/lib")) == ["libc.so", "libm.so"]
    assert (tmp_path / "apptainer.calls").read_text().count("\n") == (2 if purged else 1)
    assert os.listdir(in_use) == ["lib"]
    os.close(in_use)


@pytest.mark.parametrize(
    ("info", "user", "gpus"),
    [
        ("  seccomp\n", True, ['--gpus="device=GPU-a,MIG-b"']),
        ("  rootless\n", False, ['--gpus="device=GPU-a,MIG-b"']),
        (
            "  buildahVersion: 1.28.2\n  rootless: true\n",
            False,
            ["--device=nvidia.com/gpu=1", "--device=nvidia.com/gpu=MIG-b"],
        ),
    ],
)
def test_only_an_engine_with_root_is_told_the_user_and_podman_gets_gpus_as_devices(monkeypatch, info, user, gpus):
    monkeypatch.setattr(docker, "_info", lambda: subprocess.CompletedProcess([], 0, info))
    monkeypatch.setattr(os, "getgroups", lambda: [1234])
    words = docker.wrapper([Gpu(1, "GPU-a", "", "", 0, 0), Gpu(2, "MIG-b", "", "", 0, 0, by_uuid=True)])
    assert ("--group-add=1234" in words, any(word.startswith("--user=") for word in words)) == (user, user)
    assert [word for word in words if "gpu" in word] == gpus
