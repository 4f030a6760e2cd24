"""What an SSH session is sent first: a little Python that unpacks the agent and starts it, and then the agent.

That runs on whatever `python3` the node has, and leaves a key for TLS on a node that has none. The agent is left
out for a node that is likely to have it, since it takes a third of a second on a slow uplink.
"""

import hashlib
from collections.abc import Sequence

from gpuherd.agent.system import tls
from gpuherd.core.ssh.agent_bundle import cached_bundle, sources

UNFIT = 78
"""The exit status of a bootstrap that cannot work on the node."""
NO_AGENT = 79
"""That of one which came without the agent, and did not find it there."""
_FIRST_LINE = """
def read(size, data=b""):
    while len(data) < size:
        data += sys.stdin.buffer.raw.read(size - len(data)) or sys.exit(1)
    return data
exec(read({size}))
"""
"""Nothing may be read ahead, since a resident may take the stream over."""
_SOURCE = """
import gc, os
gc.set_threshold(100_000)  # A manifest is many small objects, and none of them is garbage.
work_dir, code = {work_dir!a}, read({size})
def unfit(why):
    sys.stderr.write(why)
    sys.exit({unfit})
python = sys.executable
if sys.version_info < (3, 8):  # As on RHEL 8, where a newer one has a longer name.
    import shutil
    python = next(filter(None, (shutil.which("python3.%d" % minor) for minor in range(20, 7, -1))), None)
if not python or sys.platform != "linux":
    unfit("gpuherd needs Linux and Python 3.8 or later there")
root = os.path.join(os.path.expanduser("~"), os.path.expanduser(work_dir))
folder = os.path.join(root, "agent", {name!r})
def whole():  # A site's purge takes old files and leaves their folders.
    return sum(name.endswith(".py") for _, _, names in os.walk(folder) for name in names) >= {files}
if not whole():
    if not code:
        sys.exit({no_agent})
    import io, shutil, tempfile, zipfile
    try:
        top = os.path.dirname(os.path.dirname(root))
        fresh = not os.path.exists(top)
        os.makedirs(root, 0o700, exist_ok=True)
        if fresh:
            open(os.path.join(top, ".made-by-gpuherd"), "w").close()
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        draft = tempfile.mkdtemp(dir=os.path.dirname(folder))
        zipfile.ZipFile(io.BytesIO(code)).extractall(draft)
        if os.path.isdir(folder) and not whole():
            shutil.rmtree(folder)
        os.rename(draft, folder)
    except OSError as error:
        if not whole():
            unfit("gpuherd cannot write to %s: %s" % (root, error.strerror))
        shutil.rmtree(draft)
key = os.path.join(root, {key_file!r})
try:
    if not (os.path.exists(key) and os.path.getsize(key)):
        draft = "%s.%d" % (key, os.getpid())
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write({key!r})
        os.rename(draft, key)
except OSError:
    pass  # A node with a full disk must still give its results.
if sys.version_info < (3, 8):
    serve = "import sys; sys.path.insert(0, %a); from gpuherd_agent.{module} import main; main(*%a)"
    serve %= (folder, [work_dir] + {arguments!a})
    os.execv(python, [python, "-Xutf8", "-ISc", serve, "gpuherd-agent"])
def hand_over(address):
    import _socket, marshal, _struct
    line = _socket.socket(_socket.AF_UNIX)
    line.connect(address)
    if _struct.unpack("iII", line.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))[1] == os.getuid():
        line.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _struct.pack("3i", 0, 1, 2))])
        line.sendall(marshal.dumps((os.getcwd(), dict(os.environb), [work_dir] + {arguments!a})))
        line.shutdown(_socket.SHUT_WR)
        if line.recv(1):
            line.recv(1)
            os._exit(0)
address = ""
if {login!r}:
    try:
        import zlib
        mask = os.umask(0o077)
        os.umask(mask)
        inherited = repr((python, folder, mask, open("/proc/self/limits").read()))  # A login script can change these.
        address = "\\0gpuherd-%s-%d-%x" % ({login!r}, os.getppid(), zlib.crc32(os.fsencode(inherited)))
        hand_over(address)
    except OSError:
        pass
sys.path.insert(0, folder)
from gpuherd_agent.{module} import main
if address:
    from gpuherd_agent.resident import stay
    stay(address, main)
main(work_dir, *{arguments!a})
os._exit(0)  # Taking the interpreter apart would cost more than most requests.
"""


def first_bytes(
    work_dir: str, key: str, module: str, arguments: Sequence[object], login: str, with_agent: bool
) -> bytes:
    """The `main` of the agent's `module` is given the work folder and the `arguments`.

    `login` names a kept login, beside which a loaded agent is to stay. It is empty for none.
    """
    agent = cached_bundle()
    code = agent if with_agent else b""
    source = _SOURCE.format(
        work_dir=work_dir,
        size=len(code),
        name=hashlib.sha256(agent).hexdigest()[:16],
        files=len(sources()),
        unfit=UNFIT,
        no_agent=NO_AGENT,
        key_file=tls.KEY_FILE,
        key=key,
        module=module,
        arguments=list(arguments),
        login=login,
    ).encode()
    return f"exec({_FIRST_LINE.format(size=len(source))!a})\n".encode() + source + code
