# `gearline serve` as a KServe predictor. NOT RUN: this manifest has not been applied to a cluster.
#
# It needs three things of yours:
# - an image with Gearline and its extra "serve", in place of example.com/gearline:latest;
# - a volume claim "models", whose folder "minilm" was written by Embedder(..., target="x86-64-v3").save(...);
# - the key: kubectl create secret generic gearline --from-literal=api-key=...
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: minilm
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    terminationGracePeriodSeconds: 60
    containers:
      - name: kserve-container
        image: example.com/gearline:latest
        command: [gearline, serve]
        args: [minilm=/mnt/models, --host=0.0.0.0, --port=8080, --drain=10]
        env:
          - name: STORAGE_URI # KServe puts this folder at /mnt/models
            value: pvc://models/minilm
          - name: GEARLINE_API_KEY
            valueFrom:
              secretKeyRef: { name: gearline, key: api-key }
        ports:
          - containerPort: 8080
            protocol: TCP
        readinessProbe:
          httpGet: { path: /v2/health/ready, port: 8080 }
          periodSeconds: 2
        livenessProbe:
          httpGet: { path: /v2/health/live, port: 8080 }
          initialDelaySeconds: 30
          timeoutSeconds: 5
        resources: # Gearline takes its number of threads from the limit
          requests: { cpu: "4", memory: 1Gi }
          limits: { cpu: "4", memory: 2Gi }
