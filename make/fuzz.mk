# The fuzzer of the file readers: clang's libFuzzer, with the address and undefined-behaviour sanitizers.

FUZZ_SANITIZE := -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize-recover=all
# CI's short run builds quickest at level 0. Long runs go faster at level 1.
FUZZ_O ?= 1

# These are instrumented. What else they call comes from the ordinary build.
FUZZ_READERS := $(addprefix llmc/io/,byte_input debug_state eval_file file json json_parse llmc_header model_file \
        safetensors shard signature state_file text_input) \
    $(addprefix llmc/text/,added_tokens bpe char_class encoder hellaswag nfc splitter tokenizer tokenizer_bin \
        tokenizer_json_read utf8_stream vocabulary) \
    $(addprefix llmc/infer/,hf_config hf_weights native_model tensor_parts) \
    llmc/train/manifest llmc/train/model_shape llmc/watch/history
FUZZER := $(BUILD)/fuzz-O$(FUZZ_O)/fuzz

$(call host_rules,fuzz-O$(FUZZ_O),-O$(FUZZ_O) -gline-tables-only -D_GLIBCXX_ASSERTIONS $(FUZZ_SANITIZE))
$(BUILD)/fuzz-%.o: private override CXX := clang++
$(BUILD)/fuzz-O$(FUZZ_O)/llmc/text/nfc.o: FILE_FLAGS += $(if $(UTF8PROC),-DLLMC_HAS_UTF8PROC)

$(FUZZER): private override CXX := clang++
$(FUZZER): $(call objects,fuzz-O$(FUZZ_O),$(FUZZ_READERS)) $(call objects,host,$(wildcard dev/test/fuzz/*.cpp)) \
        $(BUILD)/host/dev/test/support/files.o $(call engine,cpu)
	$(call link,$(FUZZ_SANITIZE) $(CPU_LIBS:-fopenmp=-fopenmp=libgomp))

.PHONY: fuzzer check-fuzz
fuzzer: $(FUZZER)
ci-checks: check-fuzz
check-fuzz: $(call engine,cpu) $(BUILD)/host/dev/test/support/files.o
	+@FUZZ_O=0 BUILD=$(BUILD) scripts/fuzz.sh --runs 3000
