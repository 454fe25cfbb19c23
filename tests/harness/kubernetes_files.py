"""The settings, keys and only image of the tests' Kubernetes."""

import hashlib
import io
import json
import re
import secrets
import shutil
import subprocess
import tarfile
import uuid
from pathlib import Path

NODE = "node1"
ADDRESS = "10.212.0.1"
IMAGE = "localhost/empty:1"
CONTROLLERS = "job,endpointslice,garbagecollector,serviceaccount,root-ca-cert-publisher"
# The API server's watch cache needs a newer etcd than conda-forge has.
ARGUMENTS = {
    "etcd": "--data-dir /var/lib/etcd --advertise-client-urls http://127.0.0.1:2379",
    "containerd": "--config /etc/containerd.toml",
    "kube-apiserver": f"""
        --etcd-servers http://127.0.0.1:2379 --advertise-address {ADDRESS}
        --service-cluster-ip-range 10.213.0.0/24 --token-auth-file /etc/tokens
        --tls-cert-file /etc/server.crt --tls-private-key-file /etc/server.key
        --service-account-key-file /etc/server.crt --service-account-issuer https://{ADDRESS}
        --service-account-signing-key-file /etc/server.key --enable-priority-and-fairness=false
        --kubelet-preferred-address-types InternalIP --watch-cache=false""",
    "kube-controller-manager": f"""
        --kubeconfig /etc/kubeconfig --controllers {CONTROLLERS} --leader-elect=false
        --secure-port 0 --root-ca-file /etc/server.crt""",
    "kubelet": f"--kubeconfig /etc/kubeconfig --config /etc/kubelet.json --node-ip {ADDRESS}",
    "coredns": "-conf /etc/Corefile",
}
# No pod is to be safer from the kernel's memory killer than the tests are.
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
containerd.snapshotter = "native"
cni.bin_dir = "{programs}"
"""
COREFILE = """
. {{
  bind {address}
  template ANY ANY {{
    rcode NXDOMAIN
  }}
}}
cluster.local in-addr.arpa ip6.arpa {{
  bind {address}
  kubernetes {{
    kubeconfig /etc/kubeconfig test
    pods insecure
    ttl 30
  }}
  {cache}
}}
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "bridge",
    "bridge": "pods",
    "ipam": {"type": "host-local", "subnet": "10.212.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]},
}


def kubelet():
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "tlsCertFile": "/etc/server.crt",
        "tlsPrivateKeyFile": "/etc/server.key",
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        # It changes nothing of the machine's.
        "protectKernelDefaults": True,
        "makeIPTablesUtilChains": False,
        "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        # Nor does it mind the machine's state.
        "failSwapOn": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
    }


def kubeconfig(token):
    server = {"server": f"https://{ADDRESS}:6443", "certificate-authority": "/etc/server.crt"}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }


def archive(files, links=()):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, f"usr/{name}"
            tar.addfile(entry)
    return packed.getvalue()


def image():
    """It holds `sleep`, which is all that a pod's sandbox needs, and links into a /usr to come."""
    sleep = shutil.which("sleep")
    *libraries, loader = re.findall(r"/\S+", subprocess.check_output(["ldd", sleep], text=True))
    files = {f"pause/{Path(path).name}": Path(path).read_bytes() for path in (sleep, *libraries)}
    files["pause/loader"] = Path(loader).read_bytes()
    files["etc/passwd"] = b"root:x:0:0::/tmp:/bin/sh\n"
    layer = archive(files, links=("bin", "lib", "lib64", "sbin"))
    config = {
        "architecture": "arm64" if "aarch64" in loader else "amd64",
        "os": "linux",
        "config": {"Cmd": "/pause/loader --library-path /pause /pause/sleep infinity".split()},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    texts = {"config.json": json.dumps(config), "manifest.json": json.dumps(manifest)}
    return archive({"layer.tar": layer} | {name: text.encode() for name, text in texts.items()})


def write(directory, programs, caches_names):
    """Fills the folder that becomes the cluster's /etc."""
    etc = directory / "etc"
    token = secrets.token_hex()
    cache = "cache 30" if caches_names else ""
    files = {
        "passwd": "root:x:0:0::/tmp:/bin/sh\n",
        "group": "root:x:0:\n",
        "hosts": f"127.0.0.1 localhost\n{ADDRESS} {NODE}\n",
        "machine-id": uuid.uuid4().hex + "\n",
        "tokens": f"{token},test,test,system:masters\n",
        "kubeconfig": json.dumps(kubeconfig(token)),
        "kubelet.json": json.dumps(kubelet()),
        "containerd.toml": CONTAINERD.format(image=IMAGE, programs=programs),
        "cni/net.d/pods.conf": json.dumps(NETWORK),
        "Corefile": COREFILE.format(address=ADDRESS, cache=cache),
    }
    for name, text in files.items():
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_text(text)
    (etc / "image.tar").write_bytes(image())
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test"
    request += f" -addext subjectAltName=IP:{ADDRESS} -keyout server.key -out server.crt"
    subprocess.run(["openssl", *request.split()], cwd=etc, check=True, capture_output=True)
