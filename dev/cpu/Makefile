# The CPU kernel lab: `make`, then `./layernorm_forward` for all the variants, or `./layernorm_forward 9` for one.
# The root's rules do the compiling, so that the lab times the very objects that ship.

BUILD ?= build
ROOT := ../..
BUILT := $(if $(filter /%,$(BUILD)),,$(ROOT)/)$(BUILD)/cpu-lab
PROGRAMS := layernorm_forward layernorm_backward rmsnorm_forward rmsnorm_backward fused_residual_forward \
    matmul_residual_norm

.PHONY: all clean $(PROGRAMS)
.NOTPARALLEL:
all: $(PROGRAMS)

$(PROGRAMS):
	@$(MAKE) --no-print-directory -s -C $(ROOT) $(BUILD)/cpu-lab/$@
	@cp $(BUILT)/$@ $@

clean:
	rm -f $(PROGRAMS)
