// One round of echo.rs: prints the mean nanoseconds of CALLS calls to the server at SOCKET.

#include <burst.h>
#include <stdio.h>
#include <stdlib.h>

static burst_error error;

static void must(burst_status status) {
    if (status != BURST_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

// Out of line, as the Rust side's are.
__attribute__((noinline)) static void fill(uint32_t *input, size_t count, uint32_t value) {
    for (size_t i = 0; i < count; i++) input[i] = value;
}

__attribute__((noinline)) static void check(const uint32_t *output, size_t count, uint32_t value) {
    uint32_t wrong = 0;
    for (size_t i = 0; i < count; i++) wrong |= output[i] ^ (value + 1);
    if (wrong) abort();
}

static void call_often(burst_execution *echo, uint32_t calls) {
    for (uint32_t value = 0; value < calls; value++) {
        void *input;
        const void *output;
        size_t count;
        must(burst_execution_input(echo, 0, BURST_U32, &input, &count, &error));
        fill(input, count, value);
        must(burst_execution_run(echo, BURST_DEFAULT_DEADLINE, &error));
        must(burst_execution_output(echo, 0, BURST_U32, &output, &count, &error));
        check(output, count, value);
    }
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    uint32_t calls = (uint32_t)atoi(argv[2]);
    burst_device *device;
    burst_model *model;
    burst_session *session;
    burst_execution *echo;
    must(burst_device_connect(argv[1], NULL, &device, &error));
    must(burst_model_open(device, "echo", &model, &error));
    must(burst_session_open(model, NULL, &session, &error));
    must(burst_execution_create(session, &echo, &error));

    call_often(echo, calls);
    uint64_t start = burst_deadline_after(0);
    call_often(echo, calls);
    printf("%f\n", (double)(burst_deadline_after(0) - start) / calls);
}
