"""The system description of a submission."""

from typing import Any

from llama31_bench.results.finding import run_folder_of
from llama31_bench.run_folder.log import Log

_STATUSES = {"onprem": "Available on-premise", "cloud": "Available cloud", "preview": "Preview"}
_LEFT_BLANK = (
    "host_processor_frequency",
    "host_processor_caches",
    "host_processor_interconnect",
    "host_storage_type",
    "host_storage_capacity",
    "host_networking",
    "host_networking_topology",
    "host_memory_configuration",
    "accelerator_host_interconnect",
    "accelerator_frequency",
    "accelerator_on-chip_memories",
    "accelerator_memory_configuration",
    "accelerator_interconnect",
    "accelerator_interconnect_topology",
    "cooling",
    "hw_notes",
    "sw_notes",
)


def describe_system(log: Log) -> dict[str, Any]:
    """All 33 fields. Those that the run did not record are empty."""
    folder = run_folder_of(log.path)
    summary = folder.read_summary() if folder else {}
    hardware, versions = summary.get("hardware", {}), summary.get("versions", {})
    sockets, cores = hardware.get("cpu_sockets"), hardware.get("cpu_cores")
    engine = [
        f"{name} {versions[name]}"
        for name in ("llama31-bench", "nemo-toolkit", "megatron-core", "torch")
        if name in versions
    ]
    recorded = {
        "submitter": log.value("submission_org"),
        "division": log.value("submission_division"),
        "status": _STATUSES.get(
            str(log.value("submission_status") or "onprem"), "Research, Development, or Internal (RDI)"
        ),
        "system_name": log.value("submission_platform"),
        "number_of_nodes": summary.get("nodes"),
        "host_processors_per_node": sockets,
        "host_processor_model_name": hardware.get("cpu"),
        "host_processor_core_count": sockets and cores and cores // sockets,
        "host_processor_vcpu_count": hardware.get("cpu_threads"),
        "host_memory_capacity": "memory_gib" in hardware and f"{hardware['memory_gib']} GiB",
        "accelerators_per_node": "gpu" in hardware and summary["devices_per_node"],
        "accelerator_model_name": hardware.get("gpu"),
        "accelerator_memory_capacity": "gpu" in hardware and f"{hardware['gpu_memory_gib']} GiB",
        "framework": ", ".join(engine),
        "other_software_stack": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "operating_system": hardware.get("operating_system"),
    }
    return {name: str(value or "") for name, value in recorded.items()} | dict.fromkeys(_LEFT_BLANK, "")
