// Kinds are shown only to a token, so the document is fetched again once one is given.
let token = null;

const reloadWithToken = () => ({
  statePlugins: {
    auth: {
      wrapActions: {
        authorize: (authorize, system) => (credentials) => {
          token = credentials.token.value;
          authorize(credentials);
          system.specActions.download("openapi.json");
        },
      },
    },
  },
});

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#docs",
  validatorUrl: null,
  plugins: [reloadWithToken],
  requestInterceptor: (request) => {
    if (token && request.loadSpec) request.headers.Authorization = `Bearer ${token}`;
    return request;
  },
});
