// A model with state in an audio callback, which must never allocate, lock or wait.
//
//     audio_callback MODEL
//
// The model takes and gives a block of samples and then its state, as DTLN's second stage does.
// Each callback collects the block that the last one sent, so the effect adds one block of delay.
// If the answer is late or the server has gone, the audio passes through unchanged.

#include <burst.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLES = 0, STATE = 1 };
enum { BLOCK = 512, SAMPLE_RATE = 48000, CALLBACKS = 100 };

typedef struct {
    burst_execution *execution;
    float last_input[BLOCK];
    unsigned processed, passed_through;
} effect;

// Runs on the audio thread.
static void process(effect *self, const float *input, float *output) {
    const void *answer;
    burst_status status = burst_execution_poll(self->execution, NULL);
    if (status == BURST_OK &&
        burst_execution_output(self->execution, SAMPLES, BURST_F32, &answer, NULL, NULL) == BURST_OK) {
        memcpy(output, answer, sizeof(float[BLOCK]));
        self->processed++;
    } else {
        memcpy(output, self->last_input, sizeof(float[BLOCK]));
        self->passed_through++;
    }
    memcpy(self->last_input, input, sizeof(float[BLOCK]));

    // The deadline falls before the next callback, which ends the call one way or the other.
    void *request;
    if (burst_execution_input(self->execution, SAMPLES, BURST_F32, &request, NULL, NULL) == BURST_OK) {
        memcpy(request, input, sizeof(float[BLOCK]));
        uint64_t half_a_block = 500000000ull * BLOCK / SAMPLE_RATE;
        burst_execution_submit(self->execution, burst_deadline_after(half_a_block), NULL);
    }
}

static burst_error error;

static void must(burst_status status) {
    if (status != BURST_OK) {
        fprintf(stderr, "%s: %s\n", burst_status_name(status), error.message);
        exit(1);
    }
}

// Runs before the audio starts. A fault in the private server cannot take the host down.
static burst_execution *prepare(const char *path) {
    burst_device *device;
    burst_model *model;
    burst_session *session;
    burst_builder *builder;
    burst_execution *execution;
    must(burst_device_spawn(NULL, NULL, &device, &error));
    must(burst_model_from_file(device, path, &model, &error));
    must(burst_session_open(model, NULL, &session, &error));
    must(burst_builder_create(session, &builder, &error));
    burst_shape block = {3, {1, 1, BLOCK}};
    must(burst_builder_set_shape(builder, BURST_INPUT, SAMPLES, &block, &error));
    must(burst_builder_set_shape(builder, BURST_OUTPUT, SAMPLES, &block, &error));
    must(burst_builder_feed_back(builder, STATE, STATE, &error));
    must(burst_builder_build(builder, &execution, &error));

    // The execution keeps what it needs of these.
    burst_builder_free(builder);
    burst_session_free(session);
    burst_model_free(model);
    burst_device_free(device);
    return execution;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL\n", argv[0]);
        return 2;
    }
    effect denoiser = {.execution = prepare(argv[1])};

    // Stands in for the sound card.
    float input[BLOCK], output[BLOCK];
    for (int callback = 0; callback < CALLBACKS; callback++) {
        for (int i = 0; i < BLOCK; i++) input[i] = 0.3f * sinf(0.06f * (float)(callback * BLOCK + i));
        process(&denoiser, input, output);
        nanosleep(&(struct timespec){.tv_nsec = 1000000000ll * BLOCK / SAMPLE_RATE}, NULL);
    }

    printf("%u blocks processed, %u passed through\n", denoiser.processed, denoiser.passed_through);
    burst_execution_free(denoiser.execution);
    return denoiser.processed == 0;
}
