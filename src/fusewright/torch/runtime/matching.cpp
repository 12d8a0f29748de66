// Compares tensors with a record of their types, addresses and layouts. It needs no headers of Python's or PyTorch's.

typedef long long Word;

// PyList_GetItem, and the getters of PyTorch's stable C ABI, which return 0 on success.
struct Api {
    char* (*item)(void* list, Word position);
    int (*address)(void* tensor, Word* found);
    int (*dtype)(void* tensor, int* found);
    int (*ndim)(void* tensor, Word* found);
    int (*sizes)(void* tensor, Word** found);
    int (*strides)(void* tensor, Word** found);
    Word header_bytes;  // a Python object's header ends in its type, and a tensor's handle follows it
};

// A tensor's sizes and strides follow its record.
struct Record {
    Word position, type, address, dtype, ndim;
};

extern "C" bool match(const Api* api, const Word* records, const Word* end, void* list) {
    while (records < end) {
        const Record& record = *(const Record*)records;
        const Word* recorded_sizes = (const Word*)(&record + 1);
        const Word* recorded_strides = recorded_sizes + record.ndim;
        records = recorded_strides + record.ndim;

        char* object = api->item(list, record.position);
        if (!object) return false;
        Word* tensor = (Word*)(object + api->header_bytes);
        if (tensor[-1] != record.type) return false;

        Word address, ndim, *sizes, *strides;
        int dtype;
        if (api->address(tensor, &address) || address != record.address) return false;
        if (api->dtype(tensor, &dtype) || dtype != record.dtype) return false;
        if (api->ndim(tensor, &ndim) || ndim != record.ndim) return false;
        if (api->sizes(tensor, &sizes) || api->strides(tensor, &strides)) return false;
        for (Word axis = 0; axis < ndim; axis++)
            if (sizes[axis] != recorded_sizes[axis] || strides[axis] != recorded_strides[axis]) return false;
    }
    return true;
}
