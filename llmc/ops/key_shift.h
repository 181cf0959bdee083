// Key shift (from modded-nanogpt). RoPE turns only the first half of each head's pairs. In the others, the still
// columns, a position's key is that of the position before it. A query can then match the previous token of a key, and
// so one layer finds what followed an earlier copy of the current token, which otherwise takes two.
//
// It only moves values, so each step is written here once, for any back end to run over its indices.
#pragma once

#include "llmc/ops/decode.h"

namespace llmc {

// The still columns of all key heads in N rows. A head has two runs of HS/4, the second half of each of its halves.
struct StillColumns {
    Heads heads;
    int64_t N;

    LLMC_HOST_DEVICE int run() const { return heads.HS / 4; }
    LLMC_HOST_DEVICE int width() const { return 2 * heads.NKV * run(); }
    LLMC_HOST_DEVICE int64_t count() const { return N * width(); }

    // Where element i of a dense (N,width) array lies.
    struct Place {
        int64_t row, in_qkv;
        int kv_head, column;
    };
    LLMC_HOST_DEVICE Place place(int64_t i) const {
        const int64_t row = i / width();
        const int within = static_cast<int>(i - row * width()), runs = within / run();
        const int kv_head = runs / 2, column = within + (runs + 1) * run() - kv_head * heads.HS;
        return {row, row * heads.qkv_width() + (heads.NH + kv_head) * heads.HS + column, kv_head, column};
    }
};

// One step. A back end calls move<Piece>(i) for every i below still.count() that is a multiple of a Piece's elements. A
// Piece is floatX, or a 16-byte type if the runs and the pointers allow.
struct KeyShift {
    enum class Step {
        Gather,   // dense = qkv's still columns
        Scatter,  // a row's = those of the row `offset` further on in `dense`, or zeros if that is not in its sequence
        Prompt,   // leaves `dense` in the cache, at position T of `slot`, for the token that will follow a prompt
        Decode,   // a row takes its own from the cache, and leaves there what the next position will take
        // For chunks of prompts, whose rows have `slots` and `positions` too. A row with a negative slot is padding.
        TakeChunks,   // a row takes its own from the row before it in `dense`, or from the cache if it starts a run
        LeaveChunks,  // a row that ends a run leaves its part of `dense` in the cache, for the next position
    };
    Step step;
    StillColumns still;
    floatX *qkv, *dense;
    int T = 1, offset = 0;
    KvCache cache{};
    int slot = 0;
    const int *slots = nullptr, *positions = nullptr;  // of DecodeRows
    const int* packed = nullptr;  // (N) positions in packed examples, each of which then counts as a sequence

    LLMC_HOST_DEVICE bool follows_previous(int64_t row) const {
        return row > 0 && row < still.N && slots[row] == slots[row - 1] && positions[row] == positions[row - 1] + 1;
    }

    template <class Piece>
    LLMC_HOST_DEVICE void move(int64_t i) const {
        const auto piece = [](floatX* at) -> Piece& { return *reinterpret_cast<Piece*>(at); };
        const StillColumns::Place at = still.place(i);
        switch (step) {
            case Step::Gather: piece(dense + i) = piece(qkv + at.in_qkv); return;
            case Step::Scatter: {
                const int from = static_cast<int>(at.row % T) + offset;
                bool has_one = from >= 0 && from < T;
                if (has_one && packed) has_one = packed[at.row + offset] == packed[at.row] + offset;
                piece(qkv + at.in_qkv) = has_one ? piece(dense + i + int64_t{offset} * still.width()) : Piece{};
                return;
            }
            case Step::Prompt:
                piece(KvView(cache, still.heads, slot, at.kv_head).key(T, at.column)) = piece(dense + i);
                return;
            case Step::Decode: {
                const KvView head(cache, still.heads, slots[at.row], at.kv_head);
                const int position = positions[at.row];
                if (position + 1 < cache.capacity) piece(head.key(position + 1, at.column)) = piece(qkv + at.in_qkv);
                piece(qkv + at.in_qkv) = position > 0 ? piece(head.key(position, at.column)) : Piece{};
                return;
            }
            case Step::TakeChunks: {
                if (slots[at.row] < 0) return;
                const int position = positions[at.row];
                floatX* cached = KvView(cache, still.heads, slots[at.row], at.kv_head).key(position, at.column);
                floatX* from = follows_previous(at.row) ? dense + i - still.width() : cached;
                piece(qkv + at.in_qkv) = position > 0 ? piece(from) : Piece{};
                return;
            }
            case Step::LeaveChunks: {
                const int next = positions[at.row] + 1;
                if (slots[at.row] < 0 || follows_previous(at.row + 1) || next == cache.capacity) return;
                piece(KvView(cache, still.heads, slots[at.row], at.kv_head).key(next, at.column)) = piece(dense + i);
                return;
            }
        }
    }
};
void run_key_shift(const KeyShift& job);

// Shifts the keys of B sequences of T, in place. `unshifted` (N,width) keeps them as they were.
inline void key_shift_forward(floatX* qkv, floatX* unshifted, const Heads& heads, int B, int T,
                              const int* packed = nullptr) {
    const StillColumns still{heads, int64_t{B} * T};
    run_key_shift({KeyShift::Step::Gather, still, qkv, unshifted});
    run_key_shift({KeyShift::Step::Scatter, still, qkv, unshifted, T, -1, {}, 0, nullptr, nullptr, packed});
}

// Shifts the keys' gradient back, and restores the keys, which QK-norm's gradient needs. `unshifted` is overwritten.
inline void key_shift_backward(floatX* dqkv, floatX* qkv, floatX* unshifted, const Heads& heads, int B, int T,
                               const int* packed = nullptr) {
    const StillColumns still{heads, int64_t{B} * T};
    run_key_shift({KeyShift::Step::Scatter, still, qkv, unshifted, T, 0});
    run_key_shift({KeyShift::Step::Gather, still, dqkv, unshifted});
    run_key_shift({KeyShift::Step::Scatter, still, dqkv, unshifted, T, 1, {}, 0, nullptr, nullptr, packed});
}

// After key_shift_forward on a prompt of T tokens, which is fewer than the cache's capacity.
inline void key_shift_prompt(const KvCache& cache, int slot, floatX* unshifted, const Heads& heads, int T) {
    const StillColumns last{heads, 1};
    run_key_shift(
        {KeyShift::Step::Prompt, last, nullptr, unshifted + int64_t{T - 1} * last.width(), T, 0, cache, slot});
}

// In place of key_shift_forward, before attention_chunks and attention_decode. Of the N rows, those after the first
// rows.N belong to prompts, and `rows.slots` and `rows.positions` go on for them.
inline void key_shift_decode(floatX* qkv, const KvCache& cache, const DecodeRows& rows, const Heads& heads,
                             floatX* unshifted = nullptr, int64_t N = 0) {
    using Step = KeyShift::Step;
    const int D = rows.N;
    if (N > D) {
        floatX* const prompts = qkv + int64_t{D} * heads.qkv_width();
        for (const Step step : {Step::Gather, Step::TakeChunks, Step::LeaveChunks}) {
            run_key_shift(
                {step, {heads, N - D}, prompts, unshifted, 1, 0, cache, 0, rows.slots + D, rows.positions + D});
        }
    }
    if (D > 0) run_key_shift({Step::Decode, {heads, D}, qkv, nullptr, 1, 0, cache, 0, rows.slots, rows.positions});
}

}  // namespace llmc
