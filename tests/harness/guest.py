"""Debian's own kernel in an emulated machine, with no network and this machine's files, read-only.

A script runs there as an ordinary user, with ptrace_scope=1. It finds the build in /run/build and
Python in /run/python, since that user may not be let into the checkout.
"""

import os
import shlex
import shutil
import subprocess
import sys

from harness.paths import BUILD, ROOT

GUEST = ROOT / "build" / "guest"
QEMU = shutil.which("qemu-system-x86_64")
# Kernels differ in which are built in and which comes first, so each is tried twice.
MODULES = """virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci
netfs fscache 9pnet 9pnet_virtio 9p""".split()
INIT = """#!/busybox sh
/busybox mkdir -p /bin /host /shared /proc
/busybox mount -t proc proc /proc
/busybox --install -s /bin
(
set -e
for module in /modules/* /modules/*; do insmod $module 2>/dev/null || true; done
options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $options,ro,cache=loose host /host
mount -t 9p -o $options shared /shared
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mount -t tmpfs tmpfs /host/run
mkdir /host/run/build /host/run/python
mount --bind /host{build} /host/run/build
mount --bind /host{python} /host/run/python
mount -t tmpfs tmpfs /host/tmp
cp -r /shared /host/run/work
chown -R 1000:1000 /host/run/work
hostname localhost
ip link set lo up
echo 1 >/proc/sys/kernel/yama/ptrace_scope
chroot /host /usr/bin/setpriv --reuid 1000 --regid 1000 --clear-groups \\
  /usr/bin/env -i -C /run/work HOME=/run/work PATH=/run/build/bin:/run/python/bin:/usr/bin:/bin \\
  bash script.sh </host/dev/null 2>&1 | cat
cp /host/run/work/*.out /shared
)
poweroff -f
"""


def is_available():
    return QEMU is not None and any(GUEST.glob("boot/vmlinuz-*"))


def make_initramfs(folder):
    (folder / "modules").mkdir(parents=True)
    shutil.copy(next(GUEST.glob("**/bin/busybox")), folder)
    for order, name in enumerate(MODULES):
        for module in GUEST.glob(f"**/{name}.ko*"):
            shutil.copy(module, folder / "modules" / f"{order:02}-{module.name}")
    places = {"build": str(BUILD.resolve()), "python": os.path.realpath(sys.prefix)}
    (folder / "init").write_text(INIT.format(**{k: shlex.quote(v) for k, v in places.items()}))
    (folder / "init").chmod(0o755)
    names = "".join(f"{each.relative_to(folder)}\n" for each in sorted(folder.rglob("*")))
    pack = [folder / "busybox", "cpio", "-o", "-H", "newc"]
    archive = folder.with_suffix(".cpio")
    packed = subprocess.run(pack, input=names.encode(), cwd=folder, capture_output=True, check=True)
    archive.write_bytes(packed.stdout)
    return archive


def run(directory, files):
    """Runs script.sh of `files`. Returns a folder with the *.out files that it has written."""
    shared = directory / "shared"
    shared.mkdir()
    for name, text in files.items():
        (shared / name).write_text(text)
    sharing = "security_model=none,multidevs=remap"
    command = [
        *(QEMU, "-accel", "tcg", "-m", "2048", "-smp", "2", "-nodefaults", "-no-reboot"),
        *("-nic", "none", "-display", "none", "-serial", f"file:{shared}/console.txt"),
        *("-kernel", next(GUEST.glob("boot/vmlinuz-*"))),
        *("-initrd", make_initramfs(directory / "initramfs")),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
        *("-virtfs", f"local,path=/,mount_tag=host,readonly=on,{sharing}"),
        *("-virtfs", f"local,path={shared},mount_tag=shared,{sharing}"),
    ]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=600)
    finally:
        print((shared / "console.txt").read_text(errors="replace"))
    return shared
