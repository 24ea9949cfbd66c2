// Runs the C that emx-onnx-cgen makes of a file from `torchnorm export --like isaaclab`.
// It reads observations from stdin. The policy has 5 features, 2 actions and an LSTM of 64.
#include "policy.c"

int main(void) {
    static float obs[1][5], actions[1][2], h[1][1][64], c[1][1][64], next_h[1][1][64], next_c[1][1][64];
    while (1) {
        for (int i = 0; i < 5; i++)
            if (scanf("%f", &obs[0][i]) != 1) return 0;
        policy(obs, h, c, actions, next_h, next_c);
        memcpy(h, next_h, sizeof h);
        memcpy(c, next_c, sizeof c);
        printf("%.9g %.9g\n", actions[0][0], actions[0][1]);
    }
}
