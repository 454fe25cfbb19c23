"""Three nodes with the real Flux that is on PATH, whose first broker is on a fourth host."""

import shutil
from pathlib import Path

from harness.processes import wait_until
from harness.schedulers import Scheduler

FLUX = shutil.which("flux")


class Flux(Scheduler):
    helpers = frozenset({"flux-shell", "flux-job"})

    def start(self):
        self.variables = [f"PATH={Path(FLUX).parent}:/usr/bin:/usr/sbin"]
        self.lay_over_etc()
        self.add_hosts()
        self.ask("flux", "keygen", self.directory / "curve.cert")
        hosts = ", ".join(f'{{ host = "{host.name}" }}' for host in self.hosts)
        (self.directory / "flux.toml").write_text(
            f'''[bootstrap]
            curve_cert = "{self.directory}/curve.cert"
            default_bind = "tcp://eth0:8050"
            default_connect = "tcp://%h:8050"
            hosts = [{hosts}]
            [resource]
            exclude = "0"
            noverify = true
            config = [
                {{ hosts = "login,node[1-3]", cores = "0" }},
                {{ hosts = "node[1-3]", gpus = "0-3" }},
            ]
            '''
        )
        for host in self.hosts:
            host.ip("route add default dev eth0")  # an instance listens on this route's interface
            host.run("mkdir", f"/run/{host.name}")
            settings = [f"-Srundir=/run/{host.name}", "-Sbroker.rc2_none"]
            self.serve(host, "flux", "broker", "--config-path=flux.toml", *settings)
        self.variables.append("FLUX_URI=local:///run/login/local-0")
        free = ["flux", "resource", "list", "-s", "free", "-no", "{nnodes}"]
        wait_until(lambda: self.try_to(*free).stdout.strip() == "3", "the nodes")

    def submit(self, nodes, output, options):
        """With a count of slots, a job has only the GPUs that it asks for."""
        size = [f"--nodes={nodes}", f"--nslots={nodes}"]
        return ["flux", "batch", *size, f"--output={output}", *options]

    def cancel(self, job="--all"):
        self.try_to("flux", "cancel", job)
