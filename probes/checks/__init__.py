"""The probes, by their ids. An id never changes its meaning."""

from probes.checks import agent, answers, files, network, privilege
from probes.checks.probe import Probe

PROBES = {
    each.id: each
    for module in (files, answers, network, privilege, agent)
    for each in vars(module).values()
    if isinstance(each, Probe)
}
