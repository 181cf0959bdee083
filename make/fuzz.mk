# The fuzzer of the file readers: clang's libFuzzer, with the address and undefined-behaviour sanitizers.

FUZZ_SANITIZE := -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize-recover=all
# CI's short run builds quickest at level 0. Long runs go faster at level 1.
FUZZ_O ?= 1

# These are instrumented. What else they call comes from the ordinary build.
FUZZ_READERS := $(addprefix llmc/io/,byte_input file json json_parse signature text_input utf8_stream) \
    $(addprefix llmc/formats/,debug_state eval_file hf_config hf_weights llmc_header model_file native_model safetensors \
        shard state_file tensor_parts) \
    $(addprefix llmc/text/,added_tokens bpe char_class encoder nfc splitter tokenizer tokenizer_bin tokenizer_json_read \
        vocabulary) \
    llmc/data/hellaswag llmc/model/config llmc/store/manifest llmc/watch/history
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
