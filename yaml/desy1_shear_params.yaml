# The parameters that the desy1_shear runs share.
omegam: {prior: {min: 0.2, max: 0.6}, ref: [0.3, 0.01], proposal: 0.01, latex: \Omega_m}
sigma8: {prior: {min: 0.6, max: 0.9}, ref: [0.76, 0.01], proposal: 0.01, latex: \sigma_8}
omegab: {prior: {min: 0.03, max: 0.07}, ref: [0.05, 0.005], proposal: 0.01, latex: \Omega_b}
h: {prior: {min: 0.55, max: 0.91}, ref: [0.7, 0.03], proposal: 0.05, latex: h}
ns: {prior: {min: 0.87, max: 1.07}, ref: [0.96, 0.02], proposal: 0.04, latex: n_s}
mnu: 0
A_IA: 0
eta_IA: 0
bk2_matter: 0
R_matter: 2
S8: {latex: S_8}
