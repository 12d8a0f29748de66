// Runs a launch table whose slots are a Python list of tensors. The text of launch_table.cpp precedes this.

// Functions of Python's C API and of PyTorch's stable C ABI, so that it needs the headers of neither.
struct Api {
    char* (*item)(void* list, Word position);               // PyList_GetItem
    int (*set_item)(void* list, Word position, void* item); // PyList_SetItem, which takes over the reference
    char* (*call)(void* function, void* arguments);         // PyObject_CallObject
    void (*add_reference)(void* object);                    // Py_IncRef
    int (*check_signals)();                                 // PyErr_CheckSignals
    void* (*release_gil)();                                 // PyEval_SaveThread
    void (*acquire_gil)(void* thread);                      // PyEval_RestoreThread
    int (*address)(void* tensor, Word* found);              // aoti_torch_get_data_ptr
    void* none;
    Word header_bytes;  // a tensor's handle follows its Python object's header
};

struct Table {
    const Api* api;
    const Word* steps;
    const Input* inputs;
    Word num_inputs, num_slots;
    void* allocations;  // a list with the allocator's arguments for each slot
};

// It releases the GIL for launches, which block while a CPU's kernel runs or a GPU's queue is full.
struct Tensors {
    const Table& table;
    const Api& api;
    void *slots, *allocator;
    void* thread = nullptr;

    void before_command() {
        if (!thread) thread = api.release_gil();
    }
    void hold_gil() {
        if (thread) api.acquire_gil(thread);
        thread = nullptr;
    }
    bool read_address(Word slot, Word* address) {
        return !api.address(api.item(slots, slot) + api.header_bytes, address);
    }
    bool allocate(Word slot, Word* address) {
        hold_gil();
        char* tensor = api.check_signals() ? nullptr : api.call(allocator, api.item(table.allocations, slot));
        return tensor && !api.set_item(slots, slot, tensor) && read_address(slot, address);
    }
    void free(Word slot) {
        hold_gil();
        api.add_reference(api.none);
        api.set_item(slots, slot, api.none);
    }
};

// Returns -1, with nothing done, if the inputs do not fit. Otherwise the low half has the number of commands that were
// completed, and the high half has the next one's status. The allocator's exception stays set, for ctypes to raise.
extern "C" Word run(const Table* table, void* slots, void* allocator, Word stream) {
    Tensors tensors{*table, *table->api, slots, allocator};
    Word* addresses = (Word*)__builtin_alloca(table->num_slots * sizeof(Word));
    for (const Input* input = table->inputs; input < table->inputs + table->num_inputs; input++)
        if (!tensors.read_address(input->slot, addresses + input->slot)) return -1;
    if (!inputs_fit(table->inputs, table->num_inputs, addresses)) return -1;
    Outcome outcome = run_steps(table->steps, addresses, stream, tensors);
    tensors.hold_gil();
    return outcome.status << 32 | outcome.completed;
}
