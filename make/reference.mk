# The reference test's other builds and its fixtures, and CI's checks that are not test programs.

# Other make files add prerequisites to this.
.PHONY: ci-checks
ci-checks:

# The op suite's attention reference is most of its running time on a GPU.
$(BUILD)/test-%/dev/test/ops/attention_reference.o: FILE_FLAGS += -O3

# test_gpt2cu's kernels, run on the CPU: the only BF16 training that a machine with no GPU can check.
$(BUILD)/tests/test_gpt2-emulator-BF16: $(REFERENCE_TEST) $(call engine,emulator-BF16)
	$(call link)
HOST_TESTS += $(BUILD)/tests/test_gpt2-emulator-BF16

FIXTURES := dev/reference/fixtures
WRITE_FIXTURE := python3 -m dev.reference.write --device cpu --layers 2 --context 32 -b 2 -t 19 \
    --learning-rate 0.001 --weight-decay 0.5

.PHONY: fixtures
fixtures:
	$(WRITE_FIXTURE) --out $(FIXTURES)/gpt2 --channels 64 --heads 2 --vocab-size 99
	rm $(FIXTURES)/gpt2.bin
	$(WRITE_FIXTURE) --out $(FIXTURES)/llama --family llama --channels 48 --heads 3 --kv-heads 1 --head-size 32 \
	    --hidden 88 --vocab-size 66 --rope-factor 4
