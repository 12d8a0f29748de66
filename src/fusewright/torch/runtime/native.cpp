// Loops over a Python list of tensors. The text of runtime/launch_table.cpp precedes this.

// Functions of Python's C API and of PyTorch's stable C ABI, so that it needs the headers of neither.
struct Api {
    char* (*item)(void* list, Word position);
    int (*set_item)(void* list, Word position, void* item);  // which takes over the reference
    char* (*call)(void* function, void* arguments);
    void (*add_reference)(void* object);
    int (*is_subtype)(Word type, Word base);
    int (*check_signals)();
    void* (*release_gil)();
    void (*acquire_gil)(void* thread);
    // These return 0 on success.
    int (*address)(void* tensor, Word* found);
    int (*dtype)(void* tensor, int* found);
    int (*ndim)(void* tensor, Word* found);
    int (*sizes)(void* tensor, Word** found);
    int (*strides)(void* tensor, Word** found);
    void* none;
    Word tensor_type;
    Word header_bytes;  // a Python object's header ends in its type, and a tensor's handle follows it
};

static Api api;

extern "C" void take_api(const Api* given) { api = *given; }

// Null unless the item is a tensor.
static Word* tensor_at(void* list, Word position) {
    char* object = api.item(list, position);
    Word* tensor = (Word*)(object + api.header_bytes);
    return object && api.is_subtype(tensor[-1], api.tensor_type) ? tensor : nullptr;
}

static bool read_address(void* list, Word position, Word* address) {
    Word* tensor = tensor_at(list, position);
    return tensor && !api.address(tensor, address);
}

// A tensor's sizes and strides follow its record.
struct Record {
    Word position, type, address, dtype, ndim;
};

// Whether the tensors have the recorded types, addresses and layouts.
extern "C" bool same_memory(const Word* records, const Word* end, void* list) {
    while (records < end) {
        const Record& record = *(const Record*)records;
        const Word* recorded_sizes = (const Word*)(&record + 1);
        const Word* recorded_strides = recorded_sizes + record.ndim;
        records = recorded_strides + record.ndim;

        char* object = api.item(list, record.position);
        if (!object) return false;
        Word* tensor = (Word*)(object + api.header_bytes);
        if (tensor[-1] != record.type) return false;

        Word address, ndim, *sizes, *strides;
        int dtype;
        if (api.address(tensor, &address) || address != record.address) return false;
        if (api.dtype(tensor, &dtype) || dtype != record.dtype) return false;
        if (api.ndim(tensor, &ndim) || ndim != record.ndim) return false;
        if (api.sizes(tensor, &sizes) || api.strides(tensor, &strides)) return false;
        for (Word axis = 0; axis < ndim; axis++)
            if (sizes[axis] != recorded_sizes[axis] || strides[axis] != recorded_strides[axis]) return false;
    }
    return true;
}

static bool read_inputs(const Input* inputs, Word count, void* slots, Word* addresses) {
    for (const Input* input = inputs; input < inputs + count; input++)
        if (!read_address(slots, input->slot, addresses + input->slot)) return false;
    return inputs_fit(inputs, count, addresses);
}

// Whether the list's tensors, which each have an `Input`, are aligned and overlap as they did.
extern "C" bool same_overlap(const Input* inputs, Word count, void* list) {
    return read_inputs(inputs, count, list, (Word*)__builtin_alloca(count * sizeof(Word)));
}

struct Table {
    const Word* steps;
    const Input* inputs;
    Word num_inputs, num_slots;
    void* allocations;  // a list with the allocator's arguments for each slot
};

// A table's slots as a list of tensors. Launches release the GIL, since a CPU's kernel or a GPU's full queue blocks.
struct Tensors {
    void *slots, *allocator, *allocations;
    void* thread = nullptr;

    void before_command() {
        if (!thread) thread = api.release_gil();
    }
    void hold_gil() {
        if (thread) api.acquire_gil(thread);
        thread = nullptr;
    }
    bool allocate(Word slot, Word* address) {
        hold_gil();
        char* tensor = api.check_signals() ? nullptr : api.call(allocator, api.item(allocations, slot));
        return tensor && !api.set_item(slots, slot, tensor) && read_address(slots, slot, address);
    }
    void free(Word slot) {
        hold_gil();
        api.add_reference(api.none);
        api.set_item(slots, slot, api.none);
    }
};

// Returns -1, with nothing done, if the inputs do not fit. Otherwise the low half has the number of commands that were
// completed, and the high half has the next one's status. The allocator's exception stays set, for ctypes to raise.
extern "C" Word run_table(const Table* table, void* slots, void* allocator, Word stream) {
    Word* addresses = (Word*)__builtin_alloca(table->num_slots * sizeof(Word));
    if (!read_inputs(table->inputs, table->num_inputs, slots, addresses)) return -1;
    Tensors tensors{slots, allocator, table->allocations};
    Outcome outcome = run_steps(table->steps, addresses, stream, tensors);
    tensors.hold_gil();
    return outcome.status << 32 | outcome.completed;
}
