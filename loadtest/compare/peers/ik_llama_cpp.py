"""ik_llama.cpp, a fork of llama.cpp with faster CPU kernels and the same programs."""

from loadtest.compare.peers.base import Job, Knobs
from loadtest.compare.peers.llama_cpp import LlamaCpp, micro_batches
from quant import system


class IkLlamaCpp(LlamaCpp):
    name, flag = "ik_llama.cpp", "--ik-llama-cpp"

    def knobs(self, bits: int, job: Job) -> Knobs:
        caches = ["q8_0", "f16"] + ["bf16"] * ("avx512_bf16" in system.cpu_features())
        return {
            "weights": ["Q8_0", "Q8_K_R8"] if bits == 8 else ["Q4_0", "IQ4_XS", "Q4_K_S"],
            "repacking": ["-rtr", ""],
            "attention": [*(f"-fa on -ctk {kind} -ctv {kind}" for kind in caches), "-fa off"],
            "micro-batch": micro_batches(job),
        }
