"""Chooses the probes that see a function return, without replacing its return address."""

from msgspec.structs import replace

from ebpfprof.arch.machine_code import Flow, Instruction
from ebpfprof.worker.jobs.sites import Exit, Site
from ebpfprof.worker.sites.body import Body
from ebpfprof.worker.sites.callees import Callees
from ebpfprof.worker.sites.epilogues import Epilogues, ResultEpilogues
from ebpfprof.worker.sites.placement import site_at

_MAX_FOLLOWED = 32


def plain_exits(body: Body) -> list[Exit] | None:
    """The returns and tail calls themselves. None unless all can be probed."""
    found = []
    for way_out in sorted(body.leaving, key=lambda each: each.address):
        if (site := _exit_site(body, way_out)) is None:
            return None
        found.append(Exit(site, way_out.flow is not Flow.RETURN, way_out.target))
    return found if body.understood else None


def early_exits(body: Body) -> list[Exit] | None:
    """Like `plain_exits`, with the last branch before a return in its place where there is one."""
    if (plain := plain_exits(body)) is None:
        return None
    epilogues, found = Epilogues(body), dict[int, Exit]()
    for way_out in plain:
        for site in epilogues.sites_before(body.instructions[way_out.site.address]) or ():
            if other := found.get(site.address):  # This branch leads out whichever way it goes.
                if other.callee or way_out.callee:
                    return plain
                site = replace(site, arguments=(), condition=None)
            found[site.address] = replace(way_out, site=site)
    return list(found.values())


def result_exits(
    body: Body, callees: Callees, past_stores: bool, constants_are_rare: bool
) -> list[Exit] | None:
    """Each call passes one of these, with the result as argument 0, and calls nothing more.

    Tail calls are followed within the file. Those that remain have no argument. None if any exit
    cannot be probed. For the two flags, see `ResultEpilogues`.
    """
    found: list[Exit] = []
    bodies, visited = [body], {body.start}
    for body in bodies:
        if not body.understood or len(bodies) > _MAX_FOLLOWED:
            return None
        returning = []
        for way_out in body.leaving:
            callee = callees.of(way_out)
            if way_out.flow is Flow.RETURN or callees.returns_first_argument(way_out):
                returning.append(way_out)
            elif not callee.address:
                if (site := _exit_site(body, way_out)) is None:
                    return None
                found.append(Exit(site, tail_call=True, symbol=callee.name))
            elif callee.address not in visited:
                visited.add(callee.address)
                bodies.append(callees.body_at(callee.address))
        epilogues = ResultEpilogues(body, callees, past_stores, constants_are_rare)
        if (sites := epilogues.sites(returning)) is None:
            return None
        found += map(Exit, sites)
    return list(dict.fromkeys(found))


def _exit_site(body: Body, way_out: Instruction) -> Site | None:
    undecidable = way_out.flow is Flow.BRANCH and way_out.condition is None
    return None if undecidable else site_at(body.elf, way_out, condition=way_out.condition)
