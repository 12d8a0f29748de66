// Runs a launch table (launch_table.py). It needs no headers, and calls only what the table and its owner name.

typedef long long Word;

enum Step : Word { END, ALLOCATE, FREE, RUN };
enum Source : Word { FRAME, STREAM, FIRST_BUFFER };
constexpr Word FRAME_ALIGNMENT = 128;

// Its blanks follow it, then its calls, and then its frame. See backends/commands.py.
struct Command {
    Word frame_words, blanks, calls;
};
struct Blank {
    Word position, source;
};
struct Call {
    int (*function)(Word, Word, Word, Word);
    Word arguments, has_status;
};

// A buffer lies at an offset from the address in a slot.
struct Place {
    Word slot, offset;
};

// Returns the first status that is not 0. It is not inlined, so that each frame leaves the stack.
__attribute__((noinline)) static int run_command(
    const Command& command, const Place* buffers, const Word* addresses, Word stream) {
    const Blank* blanks = (const Blank*)(&command + 1);
    const Call* calls = (const Call*)(blanks + command.blanks);
    Word bytes = command.frame_words * sizeof(Word);
    Word* frame = (Word*)(((Word)__builtin_alloca(bytes + FRAME_ALIGNMENT) + FRAME_ALIGNMENT - 1) & -FRAME_ALIGNMENT);
    __builtin_memcpy(frame, calls + command.calls, bytes);
    for (const Blank* blank = blanks; blank < blanks + command.blanks; blank++) {
        if (blank->source >= FIRST_BUFFER) {
            const Place& place = buffers[blank->source - FIRST_BUFFER];
            frame[blank->position] += addresses[place.slot] + place.offset;
        } else {
            frame[blank->position] += blank->source == FRAME ? (Word)frame : stream;
        }
    }
    for (const Call* call = calls; call < calls + command.calls; call++) {
        const Word* x = frame + call->arguments;
        int status = call->function(x[0], x[1], x[2], x[3]);
        if (status && call->has_status) return status;
    }
    return 0;
}

// How a run ended: after this many commands, and with the status of the next one if that failed.
struct Outcome {
    Word completed = 0, status = 0;
};

// The owner provides the memory: `bool allocate(slot, address)` and `free(slot)`. It is told before each command,
// which may block. A failed allocation ends the run.
template <class Owner>
Outcome run_steps(const Word* step, Word* addresses, Word stream, Owner& owner) {
    Outcome outcome;
    while (step[0] != END) {
        if (step[0] == RUN) {  // the command, the number of its buffers, and their places
            owner.before_command();
            outcome.status = run_command(*(const Command*)step[1], (const Place*)(step + 3), addresses, stream);
            if (outcome.status) break;
            outcome.completed++;
            step += 3 + 2 * step[2];
        } else {
            Word slot = step[1];
            if (step[0] == FREE) owner.free(slot);
            else if (!owner.allocate(slot, addresses + slot)) break;
            step += 2;
        }
    }
    return outcome;
}

// What the plans assumed of an input's address. If it overlaps a written input, it must keep its distance from the
// `leader` of those that overlap. Only a leader has a `span`, which covers them all.
struct Input {
    Word slot, alignment, leader, distance, span, is_written;
};

static Word alignment_of(Word address) { return address ? address % 16 : -1; }

struct Range {
    Word start, end, is_written;
};

// An insertion sort. The inputs come in the order of their recorded addresses, and few of them tend to move.
static void insert(Range* first, Range* last, Range range) {
    for (; last > first && last[-1].start > range.start; last--) *last = last[-1];
    *last = range;
}

// Whether the inputs are aligned as they were, and overlap no written one in a new way.
static bool inputs_fit(const Input* inputs, Word count, const Word* addresses) {
    Range* ranges = (Range*)__builtin_alloca(count * sizeof(Range));
    Range* last = ranges;
    for (const Input* input = inputs; input < inputs + count; input++) {
        Word address = addresses[input->slot];
        if (alignment_of(address) != input->alignment) return false;
        if (address - addresses[input->leader] != input->distance) return false;
        if (input->span) insert(ranges, last++, {address, address + input->span, input->is_written});
    }
    Word reached = 0, reached_by_written = 0;
    for (const Range* range = ranges; range < last; range++) {
        if (range->start < (range->is_written ? reached : reached_by_written)) return false;
        if (range->end > reached) reached = range->end;
        if (range->is_written) reached_by_written = range->end;
    }
    return true;
}
