// gpt2.h's Decoder: the KV cache's slots, and the steps that extend the sequences in them. It holds floatX, so like
// train_gpt2.cu it is compiled once for each back end.
#include <algorithm>
#include <map>

#include "llmc/base/error.h"
#include "llmc/base/notice.h"
#include "llmc/model/config.h"
#include "llmc/model/forward.h"

namespace llmc {

bool Model::packs(WeightFormat format) {
    const DeviceVector probe(dtype_of<floatX>, 8);
    return pack_matrix(probe.as<floatX>(), 1, 8, format) != nullptr;
}

void Model::pack(WeightFormat format) {
    const auto pack_one = [&](Linear& linear, WeightFormat held_as) {
        if (linear.weight == nullptr) return;  // it is not in `params`
        linear.packed = pack_matrix(linear.weight, linear.OC, linear.C, held_as);
        if (linear.packed && linear.weight != network_->wte) {
            device::discard(linear.weight, sizeof(floatX) * linear.OC * linear.C);
        }
    };
    for (BlockWeights& block : network_->blocks) {
        for (Linear* linear : {&block.qkv, &block.attproj, &block.fc, &block.fcproj}) pack_one(*linear, format);
    }
    // GPT-2's final LayerNorm has a few huge outputs, which multiply the head's errors: with a GPU's one scale for each
    // row they cost 8% in perplexity. The CPU standardises each column first. A tied head is in `params` anyway.
    const bool too_coarse = config.norm.kind == NormKind::Layer && device::info().backend == "cuda";
    if (!too_coarse || !config.tied_head) pack_one(network_->head, head_format(format));
}

void Model::pack(WeightFormat format, TensorId id, int layer, const DeviceVector& matrix) {
    BlockWeights& block = network_->blocks.at(layer);
    const std::map<TensorId, Linear*> linears = {{QKVW, &block.qkv},
                                                 {ATTPROJW, &block.attproj},
                                                 {FCW, &block.fc},
                                                 {FCPROJW, &block.fcproj},
                                                 {HEADW, &network_->head}};
    Linear& linear = *linears.at(id);
    linear.packed = pack_matrix(matrix.as<floatX>(), linear.OC, linear.C, id == HEADW ? head_format(format) : format);
}

namespace {

// All of a prompt's logits would take hundreds of megabytes, so the head takes this many of its rows at a time. Not
// tuned: it is the CPU server's number of slots, whose logits need that room anyway.
constexpr int kPromptChunkRows = 32;

struct DecodeBuffers {
    std::shared_ptr<const Activations> acts;
    std::vector<KvCache> caches;
    int* tokens;  // a prompt, or the newest token of each row
    int *positions, *slots, *drawn;
    SamplingRule* rules;
    DocumentSpan* documents;  // (slots,capacity), or null
    float* logits;            // (slots,Vp), or a chunk of a prompt's

    void lay_out(Arena& arena, const ModelConfig& config, const DecoderPlan& plan) {
        const int64_t rows = std::max(plan.slots, plan.capacity), cached = int64_t{plan.slots} * plan.capacity;
        const int64_t cache_size = cached * config.num_kv_heads * config.head_size;
        acts = lay_out_inference(arena, config, rows);
        caches.resize(config.num_layers);
        for (KvCache& cache : caches) {
            cache = {arena.take<floatX>(cache_size), arena.take<floatX>(cache_size), plan.capacity};
        }
        tokens = arena.take<int>(rows);
        positions = arena.take<int>(plan.slots);
        slots = arena.take<int>(plan.slots);
        drawn = arena.take<int>(cached);
        documents = config.document_masks ? arena.take<DocumentSpan>(cached) : nullptr;
        rules = arena.take<SamplingRule>(plan.slots);
        logits = arena.take<float>(int64_t{std::max(plan.slots, kPromptChunkRows)} * config.padded_vocab_size);
    }
};

NetworkWeights read_only(NetworkWeights net) {
    for (BlockWeights& block : net.blocks) {
        for (Linear* linear : {&block.qkv, &block.attproj, &block.fc, &block.fcproj}) linear->read_only = true;
    }
    net.head.read_only = true;
    return net;
}

// Uploads one field of every sequence.
template <class T>
void upload_field(T* to, const std::vector<Sequence>& sequences, T Sequence::*field) {
    std::vector<T> values;
    for (const Sequence& sequence : sequences) values.push_back(sequence.*field);
    device::upload(to, values.data(), values.size() * sizeof(T));
}

}  // namespace

size_t memory_needed(const ModelConfig& config, const DecoderPlan& plan) {
    return weight_bytes(config) + Arena::measure([&](Arena& arena) { DecodeBuffers{}.lay_out(arena, config, plan); });
}

struct Decoder::State : DecodeBuffers {
    const NetworkWeights net;
    const DecoderPlan plan;
    Arena arena;
    std::unique_ptr<FusedDecoder> fused;
    std::map<int, device::Graph> step_graphs;  // by the number of rows

    State(const Model& model, const DecoderPlan& sizes)
        : DecodeBuffers{}, net(read_only(model.network())), plan(sizes) {}

    void check_room(int slot, int64_t positions_needed) const {
        if (slot < 0 || slot >= plan.slots) fail("slot %d is outside the decoder's %d slots", slot, plan.slots);
        if (positions_needed > plan.capacity) {
            fail("a sequence of %lld tokens is longer than the decoder's %d positions",
                 static_cast<long long>(positions_needed), plan.capacity);
        }
    }

    // `lnf` is the final norm's output for a prompt, (T,C).
    void visit_logits(const floatX* lnf, int T, const LogitsVisitor& visit) const {
        const int64_t Vp = net.head.OC;
        std::vector<float> chunk(std::min(T, kPromptChunkRows) * Vp);
        for (int first = 0; first < T; first += kPromptChunkRows) {
            const int rows = std::min(kPromptChunkRows, T - first);
            logits_forward(logits, lnf + int64_t{first} * net.C, net.head, rows);  // (rows,C) -> (rows,Vp)
            device::download(chunk.data(), logits, rows * Vp * sizeof(float));
            for (int row = 0; row < rows; row++) visit(&chunk[row * Vp]);
        }
    }

    void run_steps(int N, int steps) {
        const DecodeRows rows{N, tokens, positions, slots, rules, drawn, plan.capacity, documents};
        if (fused && N <= fused->fastest_rows()) return fused->extend(rows, logits, steps);
        for (int step = 0; step < steps; step++) {
            step_graphs[N].run([&] {
                Pass pass{tokens, N, 1};
                pass.caches = caches.data(), pass.step = &rows, pass.cached_documents = {documents, plan.capacity};
                logits_forward(logits, forward(net, *acts, pass), net.head, N);
                if (net.logit_cap > 0) cap_logits(logits, net.logit_cap, int64_t{N} * net.head.OC);
                sample_next(rows, logits, net.V, net.head.OC);
            });
        }
    }
};

Decoder::Decoder(const Model& model, const DecoderPlan& plan) : state_(std::make_unique<State>(model, plan)) {
    if (plan.capacity > model.config.max_seq_len) {
        fail("%d positions are more than the model's context of %d", plan.capacity, model.config.max_seq_len);
    }
    State& s = *state_;
    s.arena.allocate([&](Arena& arena) { s.lay_out(arena, model.config, plan); });
    const std::string beyond = beyond_fused_decoder(model.config);
    if (beyond.empty()) {
        s.fused = make_fused_decoder(s.net, s.caches);
    } else if (device::info().backend == "cuda") {
        notice("decoding without the fused decoder, which does not implement %s", beyond.c_str());
    }
}

Decoder::~Decoder() = default;

Sequence Decoder::prefill(int slot, const std::vector<int>& prompt, const SamplingRule& rule,
                          const LogitsVisitor& on_logits) {
    const State& s = *state_;
    if (prompt.empty()) fail("a prompt needs at least one token");
    s.check_room(slot, prompt.size());
    const int T = static_cast<int>(prompt.size()) - 1;
    if (T > 0) {
        device::upload(s.tokens, prompt.data(), T * sizeof(int));
        Pass pass{s.tokens, 1, T};
        pass.caches = s.caches.data(), pass.prompt_slot = slot;
        if (s.documents) pass.cached_documents = {s.documents + int64_t{slot} * s.plan.capacity, T};
        const floatX* lnf = forward(s.net, *s.acts, pass);
        if (on_logits) s.visit_logits(lnf, T, on_logits);
    }
    return {slot, T, prompt.back(), rule};
}

std::vector<int> Decoder::extend(std::vector<Sequence>& sequences, int steps) {
    State& s = *state_;
    const int N = static_cast<int>(sequences.size());
    if (N == 0 || steps == 0) return {};
    if (N > s.plan.slots) fail("%d sequences are more than the decoder's %d slots", N, s.plan.slots);
    const auto drawn_at = [&](const Sequence& q) { return int64_t{q.slot} * s.plan.capacity + q.position; };
    int64_t first = INT64_MAX, end = 0;
    for (const Sequence& sequence : sequences) {
        s.check_room(sequence.slot, int64_t{sequence.position} + steps);
        first = std::min(first, drawn_at(sequence));
        end = std::max(end, drawn_at(sequence) + steps);
    }
    upload_field(s.tokens, sequences, &Sequence::token);
    upload_field(s.positions, sequences, &Sequence::position);
    upload_field(s.slots, sequences, &Sequence::slot);
    upload_field(s.rules, sequences, &Sequence::rule);
    s.run_steps(N, steps);

    std::vector<int> drawn(end - first), tokens;
    std::vector<SamplingRule> rules(N);
    device::download(drawn.data(), s.drawn + first, drawn.size() * sizeof(int));
    device::download(rules.data(), s.rules, N * sizeof(SamplingRule));
    for (int i = 0; i < N; i++) {
        const int* own = &drawn[drawn_at(sequences[i]) - first];
        tokens.insert(tokens.end(), own, own + steps);
        sequences[i] = {sequences[i].slot, sequences[i].position + steps, tokens.back(), rules[i]};
    }
    return tokens;
}

std::vector<float> Decoder::logits(int index) const {
    std::vector<float> logits(state_->net.V);
    device::download(logits.data(), state_->logits + int64_t{index} * state_->net.head.OC,
                     logits.size() * sizeof(float));
    return logits;
}

}  // namespace llmc
