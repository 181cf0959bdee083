# The checks of .ci/run that are not test programs. Other make files add prerequisites to ci-checks.

.PHONY: ci-checks
ci-checks:

# The op suite's attention reference is most of its running time on a GPU.
$(BUILD)/test-%/dev/test/ops/attention_reference.o: FILE_FLAGS += -O3
