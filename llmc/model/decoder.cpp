// gpt2.h's Decoder: the KV cache, and the passes that read prompts into it and extend its sequences. It holds floatX,
// so like train_gpt2.cu it is compiled once for each back end.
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
    const bool too_coarse = config.norm.kind == NormKind::Layer && !packing().standardises_columns;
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
constexpr int kScoredRows = 32;
// With padding, a pass that has prompts is a multiple of the first, and its decoding rows are a power of two or a
// multiple of the second. Not tuned: they are the heights of a tensor core's tile on Hopper and before it.
constexpr int kPassMultiple = 64, kStepMultiple = 16;
constexpr int kMostStepSizes = 16;  // beyond that the multiple grows, since each size is a graph
// How many changes to the page table one upload takes, and how many steps' tokens one download does.
constexpr int kTableEntries = 8192, kStepsPerDownload = 64;

// A pass has a row for each sequence, then the rows of the prompts. Padding may follow either. A padding row among the
// sequences has a spare slot, all of whose positions lie in page 0, which no real slot is given.
struct PassSizes {
    bool padded;
    int slots, budget, multiple;

    explicit PassSizes(const DecoderPlan& plan)
        : padded(plan.padded && plan.pages > 0),
          slots(plan.slots),
          budget(
              static_cast<int>(std::min(int64_t{plan.pass_rows}, int64_t{plan.capacity} * (plan.pages ? slots : 1)))),
          multiple(static_cast<int>(round_up(ceil_div(slots, kMostStepSizes), kStepMultiple))) {}

    int step_rows(int sequences) const {
        if (!padded || sequences == 0) return sequences;
        int power = 1;
        while (power < sequences) power *= 2;
        return std::min({power, static_cast<int>(round_up(sequences, multiple)), slots});
    }
    int pass_rows(int rows) const { return padded ? static_cast<int>(round_up(rows, kPassMultiple)) : rows; }
    // Prompts keep half of the budget however many sequences there are.
    int prompt_room(int sequences) const { return std::max(budget - step_rows(sequences), (budget + 1) / 2); }

    int all_slots() const { return slots + (padded ? multiple : 0); }
    int most_rows() const { return pass_rows(slots + prompt_room(slots)); }
    int most_chunks() const { return slots + budget / PromptChunk::kMaxRows; }
};

struct DecodeBuffers {
    std::shared_ptr<const Activations> acts;
    // From `tokens` to `rules` is what a call uploads, and from `rules` to `latest` what it downloads.
    int *tokens, *positions, *slots;  // (rows)
    PromptChunk* chunks;
    SamplingRule* rules;  // (slots)
    int* latest;          // (sequences,steps)
    TableEntry* table_entries;
    float* logits;  // (slots,Vp), or some rows of a prompt's

    std::vector<KvCache> caches;
    int* page_table;          // (slots,pages_per_slot), or null
    int* drawn;               // (slots,capacity)
    DocumentSpan* documents;  // (slots,capacity), or null

    void lay_out_pass(Arena& arena, const ModelConfig& config, const DecoderPlan& plan) {
        const PassSizes sizes(plan);
        const int rows = sizes.most_rows();
        acts = lay_out_inference(arena, config, rows);
        tokens = arena.take<int>(rows);
        positions = arena.take<int>(rows);
        slots = arena.take<int>(rows);
        chunks = arena.take<PromptChunk>(sizes.most_chunks());
        rules = arena.take<SamplingRule>(plan.slots);
        latest = arena.take<int>(int64_t{plan.slots} * kStepsPerDownload);
        table_entries = arena.take<TableEntry>(plan.pages > 0 ? kTableEntries : 0);
        logits = arena.take<float>(int64_t{std::max(plan.slots, kScoredRows)} * config.padded_vocab_size);
    }

    void lay_out_cache(Arena& arena, const ModelConfig& config, const DecoderPlan& plan) {
        const int64_t all_slots = PassSizes(plan).all_slots(), places = all_slots * plan.capacity;
        const int64_t cached = plan.pages > 0 ? (plan.pages + int64_t{1}) * kPagePositions : places;
        const int64_t size = cached * config.num_kv_heads * config.head_size;
        page_table = plan.pages > 0 ? arena.take<int>(all_slots * plan.pages_per_slot()) : nullptr;
        caches.resize(config.num_layers);
        for (KvCache& cache : caches)
            cache = {arena.take<floatX>(size), arena.take<floatX>(size), plan.capacity, page_table};
        drawn = arena.take<int>(places);
        documents = config.document_masks ? arena.take<DocumentSpan>(places) : nullptr;
    }
};

// Marks the matrices, and links each to the one within `net` that is read straight after it.
void make_read_only(NetworkWeights& net) {
    if (net.merge_block) return;  // its matrices are written between the blocks
    std::vector<Linear*> order;
    for (BlockWeights& block : net.blocks)
        order.insert(order.end(), {&block.qkv, &block.attproj, &block.fc, &block.fcproj});
    order.push_back(&net.head);
    for (size_t i = 0; i < order.size(); i++)
        order[i]->read_only = true, order[i]->next = order[(i + 1) % order.size()];
    for (BlockWeights& block : net.blocks) block.qkv.next = nullptr;  // the keys and values are read first
}

}  // namespace

size_t memory_needed(const ModelConfig& config, const DecoderPlan& plan) {
    return weight_bytes(config) + Arena::measure([&](Arena& arena) {
               DecodeBuffers buffers{};
               buffers.lay_out_pass(arena, config, plan);
               buffers.lay_out_cache(arena, config, plan);
           });
}

struct Decoder::State : DecodeBuffers {
    NetworkWeights net;
    const DecoderPlan plan;
    const PassSizes sizes{plan};
    Arena pass_arena, cache_arena;
    std::unique_ptr<FusedDecoder> fused;
    std::map<int, device::Graph> step_graphs;  // by the number of rows
    std::vector<char> staged;                  // the host's copy of the buffers from `tokens` to `latest`
    std::vector<std::vector<int>> slot_pages;  // the host's copy of the page table, as far as it has been set
    std::vector<int> changed;                  // indices into the page table
    int fused_rows = 0, launched_steps = 0;

    State(const Model& model, const DecoderPlan& wanted) : DecodeBuffers{}, net(model.network()), plan(wanted) {
        make_read_only(net);
    }

    static size_t bytes_between(const void* first, const void* end) {
        return static_cast<const char*>(end) - static_cast<const char*>(first);
    }
    template <class T>
    T* on_host(T* buffer) {
        return reinterpret_cast<T*>(staged.data() + bytes_between(tokens, buffer));
    }
    DecodeRows rows(int N) const { return {N, tokens, positions, slots, rules, drawn, plan.capacity, documents}; }

    void check_slot(int slot, int64_t positions_needed) const {
        if (slot < 0 || slot >= plan.slots) fail("slot %d is outside the decoder's %d slots", slot, plan.slots);
        if (positions_needed > plan.capacity) {
            fail("a sequence of %lld tokens is longer than the decoder's %d positions",
                 static_cast<long long>(positions_needed), plan.capacity);
        }
    }

    void check_room(int slot, int64_t positions_needed) const {
        check_slot(slot, positions_needed);
        if (page_table && ceil_div(positions_needed, kPagePositions) > static_cast<int64_t>(slot_pages[slot].size())) {
            fail("slot %d has too few pages for %lld positions", slot, static_cast<long long>(positions_needed));
        }
    }

    // ---- What a pass reads

    void stage_row(int row, int token, int position, int slot) {
        on_host(tokens)[row] = token, on_host(positions)[row] = position, on_host(slots)[row] = slot;
    }

    // Returns the rows that they take, with their padding.
    int stage_sequences(const std::vector<Sequence>& sequences) {
        const int count = static_cast<int>(sequences.size()), D = sizes.step_rows(count);
        for (int row = 0; row < D; row++) {
            const Sequence sequence = row < count ? sequences[row] : Sequence{plan.slots + row - count, 0, 0, {0}};
            stage_row(row, sequence.token, sequence.position, sequence.slot);
            on_host(rules)[row] = sequence.rule;
        }
        return D;
    }

    // Fills the rows from D to N - 1, and returns the number of chunks.
    int stage_parts(const std::vector<const PromptPart*>& parts, int D, int N) {
        int row = D, count = 0;
        for (const PromptPart* part : parts) {
            for (int position = part->begin; position < part->end; position++, row++) {
                if ((position - part->begin) % PromptChunk::kMaxRows == 0) {
                    const int length = std::min(PromptChunk::kMaxRows, part->end - position);
                    on_host(chunks)[count++] = {row, length, part->slot, position};
                }
                stage_row(row, part->tokens[position], position, part->slot);
            }
        }
        for (; row < N; row++) stage_row(row, 0, 0, -1);
        return count;
    }

    void upload_page_table() {
        std::vector<TableEntry> entries;
        for (const int index : changed) {
            entries.push_back({index, slot_pages[index / plan.pages_per_slot()][index % plan.pages_per_slot()] + 1});
        }
        for (size_t first = 0; first < entries.size(); first += kTableEntries) {
            const int count = static_cast<int>(std::min<size_t>(kTableEntries, entries.size() - first));
            device::upload(table_entries, &entries[first], count * sizeof(TableEntry));
            scatter_entries(page_table, table_entries, count);
        }
        changed.clear();
    }

    // They start one position early, since a decoding step goes on from the span before its own.
    void upload_documents(const PromptPart& part) const {
        const int from = std::max(part.begin - 1, 0);
        if (from == part.end) return;
        int first = from;
        while (first > 0 && part.tokens[first] != net.document_opener) first--;
        std::vector<DocumentSpan> spans;
        for (int position = from; position < part.end; position++) {
            if (part.tokens[position] == net.document_opener) first = position;
            spans.push_back({first, part.end - 1});
        }
        device::upload(documents + int64_t{part.slot} * plan.capacity + from, spans.data(),
                       spans.size() * sizeof(DocumentSpan));
    }

    // ---- The passes

    void run_head(const floatX* lnf, int N) const {
        logits_forward(logits, lnf, net.head, N);  // (N,C) -> (N,Vp)
        if (net.logit_cap > 0) cap_logits(logits, net.logit_cap, int64_t{N} * net.head.OC);
    }

    // `lnf` is the final norm's output for the part, (T,C).
    void visit_logits(const floatX* lnf, const PromptPart& part) const {
        if (!part.on_logits) return;
        const int T = part.end - part.begin;
        const int64_t Vp = net.head.OC;
        std::vector<float> some(std::min(T, kScoredRows) * Vp);
        for (int first = 0; first < T; first += kScoredRows) {
            const int count = std::min(kScoredRows, T - first);
            run_head(lnf + int64_t{first} * net.C, count);
            device::download(some.data(), logits, count * Vp * sizeof(float));
            for (int row = 0; row < count; row++) part.on_logits(&some[row * Vp]);
        }
    }

    // The start of a prompt needs nothing from the cache, so alone in a pass it can take the kernels of training.
    void run_alone(const PromptPart& part) const {
        const int T = part.end;
        device::upload(tokens, part.tokens, T * sizeof(int));
        Pass pass{tokens, 1, T};
        pass.caches = caches.data(), pass.prompt_slot = part.slot;
        if (documents) pass.cached_documents = {documents + int64_t{part.slot} * plan.capacity, T};
        visit_logits(forward(net, *acts, pass), part);
    }

    // N rows, of which the first D draw a token.
    void run_pass(int D, int N, int chunk_count = 0, const std::vector<const PromptPart*>& parts = {}) const {
        const DecodeRows step = rows(D);
        Pass pass{tokens, N, 1};
        pass.caches = caches.data(), pass.step = &step, pass.chunks = {chunks, chunk_count};
        pass.cached_documents = {documents, plan.capacity};
        const floatX* lnf = forward(net, *acts, pass);
        int64_t row = D;
        for (const PromptPart* part : parts) {
            visit_logits(lnf + row * net.C, *part);
            row += part->end - part->begin;
        }
        if (D == 0) return;
        run_head(lnf, D);
        sample_next(step, logits, net.V, net.head.OC);
    }

    void run_steps(int sequences, int steps) {
        if (sequences == 0 || steps == 0) return;
        if (sequences <= fused_rows) return fused->extend(rows(sequences), logits, steps);
        const int D = sizes.step_rows(sequences);
        for (int step = 0; step < steps; step++) step_graphs[D].run([&] { run_pass(D, D); });
    }

    // A pass with prompts has at least `least_rows`.
    void launch(const std::vector<Sequence>& sequences, int steps, const std::vector<PromptPart>& parts,
                int least_rows = 0) {
        upload_page_table();
        std::vector<const PromptPart*> batched;
        int prompt_rows = 0;
        for (const PromptPart& part : parts) {
            if (!page_table && part.begin == 0 && part.end > 0) {
                run_alone(part);
                continue;
            }
            if (documents) upload_documents(part);
            batched.push_back(&part);
            prompt_rows += part.end - part.begin;
        }
        const int count = static_cast<int>(sequences.size()), D = stage_sequences(sequences);
        const int N = prompt_rows > 0 ? sizes.pass_rows(std::max(D + prompt_rows, least_rows)) : D;
        const int chunk_count = stage_parts(batched, D, N);
        launched_steps = steps;
        if (N == 0) return;
        device::upload(tokens, staged.data(), bytes_between(tokens, rules + D));
        if (prompt_rows > 0) run_pass(D, N, chunk_count, batched);
        run_steps(count, steps - (prompt_rows > 0));
        if (count > 0 && steps <= kStepsPerDownload) gather_drawn(latest, rows(count), steps);
    }
};

Decoder::Decoder(const Model& model, const DecoderPlan& plan) : state_(std::make_unique<State>(model, plan)) {
    if (plan.capacity > model.config.max_seq_len) {
        fail("%d positions are more than the model's context of %d", plan.capacity, model.config.max_seq_len);
    }
    if (plan.pass_rows < 1) fail("a pass needs at least one row, not %d", plan.pass_rows);
    if (plan.pages != 0 && plan.pages < plan.pages_per_slot()) {
        fail("%d pages are too few for a sequence of %d positions", plan.pages, plan.capacity);
    }
    State& s = *state_;
    s.pass_arena.allocate([&](Arena& arena) { s.lay_out_pass(arena, model.config, plan); });
    s.cache_arena.allocate([&](Arena& arena) { s.lay_out_cache(arena, model.config, plan); },
                           plan.pages > 0 ? device::reserve : device::allocate);
    s.staged.resize(State::bytes_between(s.tokens, s.latest + int64_t{plan.slots} * kStepsPerDownload));
    s.slot_pages.resize(plan.slots);
    const std::string beyond = beyond_fused_decoder(model.config);
    if (beyond.empty()) {
        s.fused = make_fused_decoder(s.net, s.caches);
        if (s.fused)
            s.fused_rows =
                plan.fused_rows < 0 ? s.fused->fastest_rows() : std::min(plan.fused_rows, s.fused->max_rows());
    } else if (device::info().backend == "cuda") {
        notice("decoding without the fused decoder, which does not implement %s", beyond.c_str());
    }
}

Decoder::~Decoder() = default;

int Decoder::prompt_room(int sequences) const { return state_->sizes.prompt_room(sequences); }

void Decoder::set_pages(int slot, const std::vector<int>& pages) {
    State& s = *state_;
    s.check_slot(slot, (static_cast<int64_t>(pages.size()) - 1) * kPagePositions + 1);
    std::vector<int>& held = s.slot_pages[slot];
    for (size_t i = 0; i < pages.size(); i++) {
        if (pages[i] < 0 || pages[i] >= s.plan.pages) fail("page %d is outside the pool of %d", pages[i], s.plan.pages);
        if (i == held.size()) held.push_back(-1);
        if (held[i] != pages[i]) s.changed.push_back(slot * s.plan.pages_per_slot() + static_cast<int>(i));
        held[i] = pages[i];
    }
}

void Decoder::launch(const std::vector<Sequence>& sequences, int steps, const std::vector<PromptPart>& parts) {
    State& s = *state_;
    const int count = static_cast<int>(sequences.size());
    if (std::max(sequences.size(), parts.size()) > static_cast<size_t>(s.plan.slots)) {
        fail("%zu sequences are more than the decoder's %d slots", std::max(sequences.size(), parts.size()),
             s.plan.slots);
    }
    if (count > 0 && steps < 1) fail("a call needs at least one step, not %d", steps);
    for (const Sequence& sequence : sequences) s.check_room(sequence.slot, int64_t{sequence.position} + steps);
    int room = prompt_room(count);
    for (const PromptPart& part : parts) {
        s.check_room(part.slot, int64_t{part.end} + 1);
        if (part.begin < 0 || part.end < part.begin) fail("a prompt has no positions %d to %d", part.begin, part.end);
        room -= part.end - part.begin;
        if (room < 0) fail("a call has room for %d tokens of prompts, and was given more", prompt_room(count));
    }
    s.launch(sequences, steps, parts);
}

std::vector<int> Decoder::collect(std::vector<Sequence>& sequences) {
    State& s = *state_;
    const int64_t count = static_cast<int64_t>(sequences.size()), steps = s.launched_steps;
    if (count == 0) return device::synchronize(), std::vector<int>();
    const bool gathered = steps <= kStepsPerDownload;
    device::download(s.on_host(s.rules), s.rules,
                     State::bytes_between(s.rules, s.latest + (gathered ? count * steps : 0)));
    std::vector<int> tokens(count * steps);
    if (gathered) std::copy_n(s.on_host(s.latest), tokens.size(), tokens.begin());
    for (int64_t i = 0; i < count; i++) {
        Sequence& sequence = sequences[i];
        const int* own = s.drawn + int64_t{sequence.slot} * s.plan.capacity + sequence.position;
        if (!gathered) device::download(&tokens[i * steps], own, steps * sizeof(int));
        sequence.position += s.launched_steps;
        sequence.token = tokens[(i + 1) * steps - 1];
        sequence.rule = s.on_host(s.rules)[i];
    }
    return tokens;
}

Sequence Decoder::prefill(int slot, const std::vector<int>& prompt, const SamplingRule& rule,
                          const LogitsVisitor& on_logits) {
    if (prompt.empty()) fail("a prompt needs at least one token");
    state_->check_room(slot, static_cast<int64_t>(prompt.size()));
    const int T = static_cast<int>(prompt.size()) - 1, room = prompt_room(0);
    for (int begin = 0; begin < T; begin += room) {
        launch({}, 0, {{slot, prompt.data(), begin, std::min(begin + room, T), on_logits}});
    }
    return {slot, T, prompt.back(), rule};
}

std::vector<int> Decoder::extend(std::vector<Sequence>& sequences, int steps) {
    if (sequences.empty() || steps == 0) return {};
    launch(sequences, steps);
    return collect(sequences);
}

// Slots without pages use page 0, which is harmless, so this goes round the checks.
void Decoder::warm_up() {
    State& s = *state_;
    constexpr int kTokens = 3, kSteps = 3;  // a pass with a prompt, and a graph's recording and replay
    if (s.plan.capacity < kTokens + kSteps || prompt_room(s.plan.slots) < kTokens) return;
    const int zeros[kTokens] = {};
    const auto run = [&](int count, int steps, int least_rows) {
        std::vector<Sequence> sequences(count);
        for (int slot = 0; slot < count; slot++) sequences[slot] = {slot, slot == 0 ? kTokens : 0, 0, {}};
        s.launch(sequences, steps, {{0, zeros, 0, kTokens}}, least_rows);
        collect(sequences);
    };
    if (!s.sizes.padded) return run(s.plan.slots, kSteps, 0);
    // The largest come first, so that the ops' scratch memory grows once.
    for (int N = s.sizes.most_rows(); N > 0; N -= kPassMultiple) run(1, 1, N);
    for (int count = s.plan.slots; count > 0; count--) {
        if (s.sizes.step_rows(count) == count) run(count, kSteps, 0);
    }
}

std::vector<float> Decoder::logits(int index) const {
    std::vector<float> logits(state_->net.V);
    device::download(logits.data(), state_->logits + int64_t{index} * state_->net.head.OC,
                     logits.size() * sizeof(float));
    return logits;
}

}  // namespace llmc
