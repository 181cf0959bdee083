# The CPU back end's benchmarks; docs/cpu.md says how to read them.

CPU_BENCHMARKS := $(addprefix $(BUILD)/dev/cpu/,matmul bandwidth)
$(CPU_BENCHMARKS): $(BUILD)/dev/cpu/%: $(BUILD)/cpu/dev/cpu/%.o $(backend_cpu)
	$(call link,$(CPU_LIBS))

.PHONY: cpu-benchmarks
cpu-benchmarks: $(CPU_BENCHMARKS)
