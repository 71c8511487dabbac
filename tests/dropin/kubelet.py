"""Prints, one a line, the arguments of `podman run` for one container of a DaemonSet or a Job.

Usage: kubelet.py FILE CONTAINER NODE_FOLDER NODE_NETWORK NODE_IP
"""

import sys
from pathlib import Path

import yaml

file, name, node, network, node_ip = sys.argv[1:]
pod = yaml.safe_load(Path(file).read_text())["spec"]["template"]["spec"]
container = next(c for c in pod.get("initContainers", []) + pod["containers"] if c["name"] == name)
security = pod["securityContext"] | container["securityContext"]
volumes = {volume["name"]: volume for volume in pod["volumes"]}
fields = {"status.hostIP": node_ip}
env = {v["name"]: fields[v["valueFrom"]["fieldRef"]["fieldPath"]] for v in container.get("env", [])}

print("--pull=never")
print(f"--network={f'ns:{network}' if pod.get('hostNetwork') else 'none'}")
print(f"--user={security['runAsUser']}:{security.get('runAsGroup', 0)}")
for action, capabilities in security["capabilities"].items():
    print(f"--cap-{action}={','.join(capabilities)}")
if not security["allowPrivilegeEscalation"]:
    print("--security-opt=no-new-privileges")
if security.get("readOnlyRootFilesystem"):
    print("--read-only", "--read-only-tmpfs=false", sep="\n")
for mount in container["volumeMounts"]:
    volume = volumes[mount["name"]]
    if "hostPath" in volume:
        source = volume["hostPath"]["path"]
    else:
        source = f"/secrets/{volume['secret']['secretName']}"
    print(f"--volume={node}{source}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}")
for variable, value in env.items():
    print(f"--env={variable}={value}")
command = container.get("command", [])
if command:
    print(f"--entrypoint={command[0]}")
print(container["image"])
for argument in command[1:] + container.get("args", []):
    for variable, value in env.items():
        argument = argument.replace(f"$({variable})", value)
    print(argument)
