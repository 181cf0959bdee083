# The libraries and their Python package; installing and packaging. docs/installing.md describes the result.

# ---- The norm library's two shared objects, and the Python package that carries them

LIBRARY_CPU := $(BUILD)/lib/libllmx_cpu.so
LIBRARY_CUDA := $(BUILD)/lib/libllmx_cuda.so
LIBRARIES := $(LIBRARY_CPU) $(if $(NVCC),$(LIBRARY_CUDA))
PYTHON_PACKAGE ?= bindings/python/llmx

$(LIBRARY_CPU): $(BUILD)/cpu/bindings/c/cpu.o $$(NORM_CPU) bindings/c/exports.map
	$(call link_shared,$(OPENMP))

$(BUILD)/library/cuda.o: bindings/c/cuda.cu $(BUILD)/cuda-flags
	$(call nvcc,$(NVCC_FLAGS) -Xcompiler -fPIC --threads 0)
$(LIBRARY_CUDA): $(BUILD)/library/cuda.o bindings/c/exports.map
	$(call link_shared,$(CUDA_LIB_DIRS:%=-L%) -lcudart_static -lrt -ldl)

.PHONY: library python
library: $(LIBRARIES)

# Makes the package importable where it lies. setup.py points PYTHON_PACKAGE into the wheel.
python: $(LIBRARIES)
	@rm -f '$(PYTHON_PACKAGE)'/libllmx_c*.so; install -t '$(PYTHON_PACKAGE)' $^

# ---- The model library: the programs' own objects, behind llmx_model.h

MODEL_LIBRARY_CPU := $(BUILD)/lib/libllmx_model_cpu.so
MODEL_LIBRARY_CUDA := $(BUILD)/lib/libllmx_model_cuda.so
MODEL_LIBRARIES := $(MODEL_LIBRARY_CPU) $(if $(NVCC),$(MODEL_LIBRARY_CUDA))
MODEL_INTERFACE := $(BUILD)/host/bindings/c/model.o bindings/c/exports.map
# A distribution's static libraries are not position-independent, so this takes the shared ones.
SHARED_SERVICE_LIBS := $(foreach l,$(SERVICE_LIBS),$(if $(filter %.a,$l),$(patsubst lib%.a,-l%,$(notdir $l)),$l))

$(MODEL_LIBRARY_CPU): $(MODEL_INTERFACE) $(call engine,cpu)
	$(call link_shared,$(CPU_LIBS) $(SHARED_SERVICE_LIBS))
$(MODEL_LIBRARY_CUDA): $(MODEL_INTERFACE) $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link_shared,$(CUDA_LIBS) $(SHARED_SERVICE_LIBS))

.PHONY: model-library python-model
model-library: $(MODEL_LIBRARIES)
python-model: $(MODEL_LIBRARIES)
	@rm -f '$(PYTHON_PACKAGE)'/libllmx_model_*.so; install -t '$(PYTHON_PACKAGE)' $^

# ---- Installing

PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/.*kLlmxVersion = "\(.*\)".*/\1/p' llmc/base/version.h)
ROOT = $(DESTDIR)$(PREFIX)

COMMAND := llmx llmx-cpu $(ARROW_PROGRAM) $(if $(NVCC),llmx-cuda)
# With Arrow's libraries and licence, if those came from the wheel. $(call install_command,FOLDER)
install_command = install -D -t "$1" $(COMMAND) $(if $(ARROW_FILES),&& install -D -m 644 -t "$1/llmx-arrow.libs" $(ARROW_FILES))
TRAINERS := train_gpt2 $(if $(NVCC),train_gpt2cu train_gpt2fp32cu)
COMPLETIONS := bash:bash-completion/completions/llmx zsh:zsh/site-functions/_llmx fish:fish/vendor_completions.d/llmx.fish

.PHONY: install install-library install-model-library install-command uninstall package can-build-command check-install

# The recipe that installs a target's prerequisites. The pkg-config and CMake files find the rest from where they lie, so
# the tree can be moved. $(call install_libraries,HEADER,DESCRIPTION)
define install_libraries
	install -D -m 644 -t "$(ROOT)/include" bindings/c/$1
	install -D -m 644 -t "$(ROOT)/lib" $^
	for b in $(^:$(BUILD)/lib/libllmx_%.so=%); do sed "s/@VERSION@/$(VERSION)/; s/@LIBRARY@/$$b/; s/@WHAT@/$2/" packaging/llmx.pc | \
	    install -D -m 644 /dev/stdin "$(ROOT)/lib/pkgconfig/llmx-$$b.pc" || exit; done
endef

install-library: $$(LIBRARIES)
	$(call install_libraries,llmx_norm.h,LayerNorm and RMSNorm kernels)
	install -D -m 644 -t "$(ROOT)/lib/cmake/llmx" packaging/llmx-config.cmake
	sed 's/@VERSION@/$(VERSION)/' packaging/llmx-config-version.cmake | \
	    install -m 644 /dev/stdin "$(ROOT)/lib/cmake/llmx/llmx-config-version.cmake"
install-model-library: $(MODEL_LIBRARIES) | install-library
	$(call install_libraries,llmx_model.h,Generating and chatting with language models)

# llmx looks for its back ends beside its real self.
install: install-library install-model-library $(COMMAND) $(TRAINERS)
	rm -rf $(addprefix "$(ROOT)"/libexec/llmx/,llmx-cuda llmx-arrow llmx-arrow.libs)
	$(call install_command,$(ROOT)/libexec/llmx)
	install -D -t "$(ROOT)/bin" $(TRAINERS)
	ln -sf ../libexec/llmx/llmx "$(ROOT)/bin/llmx"
	for c in $(COMPLETIONS); do ./llmx completion $${c%%:*} | install -D -m 644 /dev/stdin "$(ROOT)/share/$${c#*:}" || exit; done
	install -D -m 644 -t "$(ROOT)/share/doc/llmx" README.md CONTRIBUTING.md LICENSE
	install -D -m 644 -t "$(ROOT)/share/doc/llmx/docs" docs/*

uninstall:
	cd "$(ROOT)" && rm -rf libexec/llmx lib/cmake/llmx share/doc/llmx && rm -f include/llmx_norm.h include/llmx_model.h \
	    $(addprefix bin/,llmx train_gpt2 train_gpt2cu train_gpt2fp32cu) \
	    $(foreach b,cpu cuda model_cpu model_cuda,lib/libllmx_$b.so lib/pkgconfig/llmx-$b.pc) \
	    $(foreach c,$(COMPLETIONS),share/$(lastword $(subst :, ,$c)))

package: $$(LIBRARIES) $(MODEL_LIBRARIES) $(COMMAND) $(TRAINERS)
	rm -rf $(BUILD)/deb
	$(MAKE) -s install DESTDIR=$(BUILD)/deb/debian/llmx PREFIX=/usr
	packaging/deb.sh $(BUILD)/deb $(VERSION) $(BUILD)

# For setup.py: the command alone, into the wheel's folder of programs, if its libraries are here.
install-command: $(COMMAND)
	$(call install_command,$(BINDIR))
can-build-command:
	@$(CXX) $(CPPFLAGS) -x c++ -E $(addprefix -include ,zlib.h zstd.h archive.h curl/curl.h openssl/evp.h nlohmann/json_fwd.hpp) /dev/null > /dev/null

ci-checks: check-install
check-install: package
	scripts/check_install.sh unpacked $(BUILD)/llmx_$(VERSION)_*.deb
